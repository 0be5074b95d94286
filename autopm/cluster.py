"""What a job of several processes needs."""

from autopm.settings import Settings


def agree(settings: Settings, name: str, describe: object) -> None:
    pass
