"""What of a file a process has mapped, under Linux or Wine."""

from pathlib import Path


def mapped_kib(path, process="self"):
    """That are resident; None if the file is not mapped at all."""
    mappings = Path(f"/proc/{process}/smaps").read_text(errors="replace").split(str(path))[1:]
    return sum(int(each.partition("Rss:")[2].split()[0]) for each in mappings) if mappings else None
