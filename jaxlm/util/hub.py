"""Says why a request to the Hugging Face Hub failed. Its clients do their own retrying."""

import contextlib
from collections.abc import Iterator

from jaxlm.errors import UserError, first_line

_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)


@contextlib.contextmanager
def explained(what: str) -> Iterator[None]:
    """Turns a failure into a UserError. `what` completes "Cannot load ...", as a name does."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the libraries and their HTTP client share no narrower base class
        advice = " Try again later." if may_pass(error) else ""
        raise UserError(f"Cannot load {what}: {explain(error)}{advice}") from error


def may_pass(error: BaseException) -> bool:
    """Whether the Hub was busy or out of reach. Libraries often report that as a missing file."""
    from huggingface_hub.errors import OfflineModeIsEnabled

    cause = network_cause(error)
    if cause is None or isinstance(cause, OfflineModeIsEnabled):
        return False
    response = getattr(cause, "response", None)
    return response is None or response.status_code in _PASSING_STATUSES


def network_cause(error: BaseException) -> BaseException | None:
    """The nearest failed request that led to an error."""
    from huggingface_hub.errors import HfHubHTTPError
    from huggingface_hub.utils import httpx

    answers = (HfHubHTTPError, httpx.HTTPStatusError)
    kinds = (*answers, httpx.TransportError, ConnectionError, TimeoutError)
    cause = next((cause for cause in _causes(error) if isinstance(cause, kinds)), None)
    if isinstance(cause, ConnectionError) and isinstance(cause.__cause__, HfHubHTTPError):
        return cause.__cause__  # datasets turns a run of 429s into a ConnectionError
    return cause


def explain(error: BaseException) -> str:
    """A failure's cause, and its cure if it has one. An HTTP error's first line has neither."""
    from huggingface_hub import errors

    cause = network_cause(error)
    response = getattr(cause, "response", None)
    if isinstance(cause, errors.OfflineModeIsEnabled):
        return "it is neither a local path nor in the cache, and HF_HUB_OFFLINE is set."
    if isinstance(cause, errors.GatedRepoError):
        return "it is gated. Ask for access on its page on the Hub, then run `hf auth login`."
    if isinstance(cause, errors.RepositoryNotFoundError):
        cure = "If it is private, run `hf auth login`."
        return f"it is not a local path, and is not found on the Hub. {cure}"
    if isinstance(cause, errors.RevisionNotFoundError):
        return f"the Hub does not have that revision ({cause.response.url})."
    if response is not None and (cause is error or may_pass(error)):
        return f"the Hub answered {response.status_code} {response.reason_phrase}."
    if cause is not None and response is None:
        return f"the connection failed ({first_line(cause).rstrip('.')})."
    if type(error).__name__ == "DatasetGenerationError":  # which says nothing itself
        error = error.__cause__ or error
    if "scripts are no longer supported" in str(error):
        return f"{first_line(error)}. Choose a copy of it that is stored as parquet or JSON."
    return f"{first_line(error).rstrip('.')}."


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """An error and those behind it, even where `from None` hides them."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
