// llama_logits MODEL TOKEN...: writes the float32 logits after each token to the standard output.
#include <llama.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
  llama_backend_init();
  struct llama_model_params loading = llama_model_default_params();
  loading.n_gpu_layers = 0;
  struct llama_model *model = llama_model_load_from_file(argv[1], loading);
  if (!model) return 1;

  const int count = argc - 2;
  struct llama_context_params running = llama_context_default_params();
  running.n_threads = running.n_threads_batch = 1;
  running.type_k = running.type_v = GGML_TYPE_F32;
  running.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;  // It would round keys to float16.
  struct llama_context *context = llama_init_from_model(model, running);
  if (!context) return 1;

  struct llama_batch batch = llama_batch_init(count, 0, 1);
  batch.n_tokens = count;
  for (int i = 0; i < count; i++) {
    batch.token[i] = atoi(argv[2 + i]);
    batch.pos[i] = i;
    batch.n_seq_id[i] = batch.logits[i] = 1;
    batch.seq_id[i][0] = 0;
  }
  if (llama_decode(context, batch)) return 1;
  const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
  for (int i = 0; i < count; i++)
    fwrite(llama_get_logits_ith(context, i), sizeof(float), vocabulary, stdout);
}
