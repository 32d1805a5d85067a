"""Requests to the Hub: a repository's access and visibility checks, and commits."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from huggingface_hub import CommitInfo, CommitOperationAdd, HfApi
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, OfflineModeIsEnabled
from huggingface_hub.utils import httpx

from hf_debias.errors import UserError, format_flag_or_text, format_option


@dataclass(frozen=True)
class PushTarget:
    """Where a model is uploaded.

    Attributes:
        repo_id: `namespace/name`, or a name in the namespace of the token's owner.
        public: Whether the user requested a public repository.
        token: Default: the token that `hf auth login` stored, or `HF_TOKEN`.
        revision: The branch to commit to. Default: `main`.
    """

    repo_id: str
    public: bool = False
    token: str | None = field(default=None, repr=False)
    revision: str | None = None


@contextmanager
def translate_hub_errors(advice: str) -> Iterator[None]:
    """Raise a failed Hub request in the block as a `UserError`.

    Args:
        advice: The end of its message.
    """
    try:
        yield
    except (HfHubHTTPError, HFValidationError, OfflineModeIsEnabled, httpx.HTTPError) as error:
        raise UserError(f"The Hub did not accept the request: {error}\n{advice}") from error


def prepare_repository(target: PushTarget) -> str:
    """Create the repository if it is missing, and check write access and visibility.

    Args:
        target: The repository, and the visibility that it must have.

    Returns:
        The repository's id, with its namespace.
    """
    api = HfApi(token=target.token)
    id_option = format_flag_or_text("hub_model_id", "repository id")
    public_option = format_flag_or_text("hub_private_repo false", "`private=False` or `hub_private_repo=False`")
    access_advice = (
        f"Check the {id_option} and the {format_flag_or_text('hub_revision', 'revision')}, and log in with a token "
        "that has write access: run `hf auth login` or set HF_TOKEN."
    )
    with translate_hub_errors(access_advice):
        # For an existing repository, `create_repo` ignores `private` and suppresses a 403 response.
        repo_id = api.create_repo(target.repo_id, private=not target.public, exist_ok=True).repo_id
        api.auth_check(repo_id, write=True)
        is_private = api.model_info(repo_id, revision=target.revision).private
    if not is_private and not target.public:
        raise UserError(
            f"The repository {repo_id} is public, and a public upload was not requested. Choose another "
            f"{id_option}, make the repository private, or publish with {public_option}."
        )
    if is_private and target.public:
        raise UserError(
            f"The repository {repo_id} is private, and a push does not change its visibility. Make it public in its "
            f"settings on the Hub, or omit {public_option}."
        )
    return repo_id


def commit_files(target: PushTarget, files: Mapping[str, bytes], message: str) -> CommitInfo:
    """Upload files in one commit. The checks are repeated first, since visibility can change during a run.

    Args:
        target: The repository.
        files: The content of each file, by its path in the repository.
        message: The commit message.

    Returns:
        The commit.
    """
    repo_id = prepare_repository(target)
    operations = [CommitOperationAdd(name, content) for name, content in files.items()]
    with translate_hub_errors("Nothing was committed."):
        return HfApi(token=target.token).create_commit(
            repo_id, operations, commit_message=message, revision=target.revision
        )


def is_public_dataset(repo_id: str) -> bool:
    """Check whether an anonymous client can find a data set on the Hub.

    Args:
        repo_id: The data set's Hub id.

    Returns:
        False for a private or missing data set.
    """
    with translate_hub_errors(f"Name the data set with {format_option('hub_dataset_name')}."):
        return HfApi(token=False).repo_exists(repo_id, repo_type="dataset")
