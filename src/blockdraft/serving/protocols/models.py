"""/v1/models, with the fields that each API's clients look for."""

from datetime import UTC, datetime

from blockdraft.serving.reply import Json


def model_card(name: str, context: int, created: int) -> Json:
    openai = {"id": name, "object": "model", "created": created, "owned_by": "blockdraft"}
    anthropic = {
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(created, UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": context,
    }
    # As vLLM, OpenRouter and llama-server name it.
    lengths = {"max_model_len": context, "context_length": context, "meta": {"n_ctx": context}}
    return openai | anthropic | lengths


def model_list(card: Json) -> Json:
    page = {"has_more": False, "first_id": card["id"], "last_id": card["id"]}
    return {"object": "list", "data": [card]} | page
