"""The names of a search's trials, and of their folders and logs. Paths are below the search's folder."""


def trial_name(number: int) -> str:
    """The reruns of the last round count down from -1, so that a search can be extended after them."""
    return f"trial-{number:03}" if number >= 0 else f"rerun-{-1 - number:03}"


def trial_folder(number: int) -> str:
    """The folder with a trial's logs, checkpoints and model."""
    return f"trials/{trial_name(number)}"


def log_path(number: int, attempt: int, rank: int = 0) -> str:
    """The file with what one worker printed in one attempt."""
    worker = f"-worker-{rank}" if rank else ""
    return f"{trial_folder(number)}/attempt-{attempt}{worker}.log"
