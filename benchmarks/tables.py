"""Results as Markdown, a row at a time, since a row can take minutes."""


def header(*names):
    row(*names)
    print("|---" * len(names) + "|")


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)
