"""Downloads of public files through huggingface_hub's resumable downloader."""

import logging
import shutil
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path, PurePosixPath

import xxhash
from filelock import FileLock
from huggingface_hub import constants
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import httpx

from hf_debias.cache import get_cache_directory
from hf_debias.errors import UserError
from hf_debias.outputs.atomic import write_atomically

logger = logging.getLogger(__name__)

# A dropped connection loses the unfinished chunk. huggingface_hub's default of 10 MiB exceeds most of these files.
CHUNK_BYTES = 1 << 16


@dataclass(frozen=True)
class Download:
    """A downloadable file or zip archive.

    Attributes:
        url: Its URL.
        megabytes: Its approximate size.
    """

    url: str
    megabytes: float

    @property
    def name(self) -> str:
        """The file name in `url`."""
        return self.url.rpartition("/")[2]

    def __str__(self) -> str:
        return f"{self.url} (about {format_size(self.megabytes)})"


class DownloadError(UserError):
    """A failed download. The caller that catches it adds the required files and their destination to the message."""


def format_size(megabytes: float) -> str:
    """Format a size for a message.

    Args:
        megabytes: The size.

    Returns:
        Text such as "21 MB" or "13 GB".
    """
    return f"{megabytes / 1000:.0f} GB" if megabytes >= 1000 else f"{max(megabytes, 1):.0f} MB"


def is_download_complete(download: Download, directory: Path) -> bool:
    """Test for the completion marker of `ensure_downloaded`.

    Args:
        download: The download.
        directory: Its destination.

    Returns:
        Whether all its files were written to `directory`.
    """
    return (directory / f".{download.name}.done").exists()


def ensure_downloaded(download: Download, directory: Path, rename: Callable[[str], str] = str) -> None:
    """Download a file, and extract it if it is an archive. Only one process does so, and only once.

    Args:
        download: The file or zip archive.
        directory: The destination.
        rename: Maps an archive member's base name to its destination name.

    Raises:
        DownloadError: If the transfer or the extraction fails, or `directory` is not writable.
    """
    if is_download_complete(download, directory):  # A read-only cache can be read, but not locked.
        return
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with FileLock(directory / f".{download.name}.lock"):
            if not is_download_complete(download, directory):
                _download_and_extract(download, directory, rename)
    except OSError as error:
        raise DownloadError(
            f"{download.name} cannot be stored in {directory} ({error.strerror or error}). "
            "Set HF_DEBIAS_CACHE to a writable directory with free space."
        ) from error


def _download_and_extract(download: Download, directory: Path, rename: Callable[[str], str]) -> None:
    stored_bytes = sum(path.stat().st_size for path in _get_download_paths(download) if path.exists())
    required_bytes = download.megabytes * 2e6 - stored_bytes  # The archive and its contents.
    if shutil.disk_usage(directory).free < required_bytes:
        raise DownloadError(
            f"{download.name} needs {format_size(required_bytes / 1e6)} free in {directory}. "
            "Free some space, or set HF_DEBIAS_CACHE to a larger disk."
        )
    logger.warning("Downloading %s", download)  # A warning is displayed even if logging is not configured.
    downloaded_path = _download_file(download)
    if download.name.endswith(".zip"):
        try:
            extract_archive(downloaded_path, directory, download.name, rename)
        except DownloadError:  # After an interruption or a full disk, the archive is valid and is kept.
            downloaded_path.unlink()
            raise
    else:
        shutil.move(downloaded_path, directory / download.name)
    (directory / f".{download.name}.done").touch()
    downloaded_path.unlink(missing_ok=True)


def extract_archive(archive: Path, directory: Path, name: str, rename: Callable[[str], str] = str) -> None:
    """Extract the non-hidden files of a zip archive, without their directory structure.

    Args:
        archive: The zip file.
        directory: The destination.
        name: The archive's name in error messages.
        rename: Maps a member's base name to its destination name.
    """
    try:
        with zipfile.ZipFile(archive) as zip_file:
            for member in zip_file.infolist():
                base_name = PurePosixPath(member.filename.replace("\\", "/")).name
                if not member.is_dir() and base_name and not base_name.startswith("."):
                    with (
                        write_atomically(directory / rename(base_name)) as temporary_path,
                        zip_file.open(member) as source,
                        temporary_path.open("wb") as destination,
                    ):
                        shutil.copyfileobj(source, destination)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise DownloadError(f"{name} is not a valid zip archive ({error}).") from error


def _get_download_paths(download: Download) -> tuple[Path, Path]:
    """Return the file's paths during and after the transfer."""
    path = get_cache_directory("downloads") / xxhash.xxh3_64_hexdigest(download.url.encode())
    return path.with_suffix(".incomplete"), path


def _download_file(download: Download) -> Path:
    incomplete_path, path = _get_download_paths(download)
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    default_chunk_bytes, constants.DOWNLOAD_CHUNK_SIZE = constants.DOWNLOAD_CHUNK_SIZE, CHUNK_BYTES
    try:
        with incomplete_path.open("ab") as file:
            headers = {"Accept-Encoding": "identity"}  # Byte ranges refer to the encoded content.
            http_get(download.url, file, resume_size=file.tell(), headers=headers, displayed_filename=download.name)
    except (httpx.HTTPError, OSError) as error:
        if isinstance(error, HfHubHTTPError) and error.response.status_code == HTTPStatus.RANGE_NOT_SATISFIABLE:
            incomplete_path.unlink()  # It is not a prefix of the server's file.
        raise DownloadError(
            f"Downloading {download.url} failed: {str(error) or type(error).__name__}\nRun the command again to resume."
        ) from error
    finally:
        constants.DOWNLOAD_CHUNK_SIZE = default_chunk_bytes
    return incomplete_path.replace(path)
