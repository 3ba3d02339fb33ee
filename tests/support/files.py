"""Writing the files that tests read."""


def write_file(directory, name, text, encoding="utf-8"):
    (directory / name).parent.mkdir(parents=True, exist_ok=True)
    (directory / name).write_bytes(text.encode(encoding))
    return directory / name


def to_windows_text(text):
    return "\ufeff" + f"\n{text}\n\n".replace("\n", "\r\n")
