"""Lookup of a benchmark's files in `data_dir`, with downloads for the missing ones."""

import logging
import re
import shutil
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash

from hf_debias.cache import get_cache_directory, get_temporary_directory, tolerate_cache_errors
from hf_debias.data.benchmarks.downloads import (
    Download,
    DownloadError,
    ensure_downloaded,
    extract_archive,
    format_size,
    is_download_complete,
)
from hf_debias.data.files import compute_file_digest, walk_directories
from hf_debias.data.readers.json_files import read_json_values
from hf_debias.errors import UserError, format_option

logger = logging.getLogger(__name__)

SEARCH_DEPTH = 4


class BenchmarkFiles:
    """Locates a benchmark's files.

    Args:
        data_dir: The directory to search before downloading, down to `SEARCH_DEPTH` levels.
    """

    def __init__(self, data_dir: Path | None) -> None:
        self.data_dir = data_dir

    @cached_property
    def directories(self) -> list[tuple[Path, set[str]]]:
        """Each directory under `data_dir` with the names of its JSON files and archives, shallowest first."""
        entries = walk_directories(self.data_dir, SEARCH_DEPTH) if self.data_dir else []
        filtered_entries = [
            (directory, {name for name in names if name.endswith((".json", ".zip"))}) for directory, names in entries
        ]
        return sorted(filtered_entries, key=lambda item: len(item[0].parts))

    def find_local_file(self, name: str, download: Download | None = None, directory_pattern: str = "") -> Path | None:
        """Find a file under `data_dir`, or extract it from a local copy of its archive.

        Args:
            name: The file name.
            download: The archive that contains the file, if any.
            directory_pattern: A regular expression that the name of the containing directory must match, unless that is
                `data_dir`. It disambiguates a generic `name` such as train.json.

        Returns:
            The path, or `None` if there is no local copy.
        """
        for directory, names in self.directories:
            if name in names and (
                directory == self.data_dir or re.search(directory_pattern, directory.name, re.IGNORECASE)
            ):
                return directory / name
        if download and download.name != name and (archive := self.find_local_file(download.name)):
            digest = compute_file_digest(archive)
            with tolerate_cache_errors():
                return _extract_member(archive, name, get_cache_directory("benchmarks") / "unpacked" / digest)
            return _extract_member(archive, name, get_temporary_directory() / digest)
        return None

    def fetch_files(self, downloads: Mapping[str, Download], directory_pattern: str = "") -> list[Path]:
        """Locate files, and download those that have no local copy.

        Args:
            downloads: The source of each file, by file name.
            directory_pattern: As in `find_local_file`.

        Returns:
            The paths, in the order of `downloads`.

        Raises:
            UserError: If a download fails. The message lists all files that are still missing.
        """
        paths = {name: self.find_local_file(name, download, directory_pattern) for name, download in downloads.items()}
        missing_downloads = {name: downloads[name] for name, path in paths.items() if path is None}
        pending_downloads = [
            download
            for download in dict.fromkeys(missing_downloads.values())
            if not is_download_complete(download, get_download_directory(download))
        ]
        if len(pending_downloads) > 1:
            total_size = format_size(sum(download.megabytes for download in pending_downloads))
            logger.warning("%d files to download, about %s in total.", len(pending_downloads), total_size)
        try:
            for name, download in missing_downloads.items():
                ensure_downloaded(download, get_download_directory(download))
                if not (get_download_directory(download) / name).exists():
                    shutil.rmtree(get_download_directory(download))
                    raise DownloadError(f"{download.url} does not contain {name}.")
        except DownloadError as error:
            failed_downloads = {
                name: download
                for name, download in missing_downloads.items()
                if not (get_download_directory(download) / name).exists()
            }
            file_list = "\n".join(f"  {name}, from {download}" for name, download in failed_downloads.items())
            raise UserError(f"{error}\n{self.placement_advice}\n{file_list}") from error
        return [path or get_download_directory(downloads[name]) / name for name, path in paths.items()]

    @property
    def placement_advice(self) -> str:
        """The sentence that precedes a list of missing files in an error message."""
        directory = self.data_dir or f"a directory, and pass it as {format_option('data_dir')}"
        return f"Put these files in {directory}:"

    def check_published_count(
        self, path: Path, item_name: str, actual_count: int, published_count: int, strict: bool = False
    ) -> None:
        """Raise `UserError` if a downloaded file has the wrong count. A local file may be a sample, so it only warns.

        Args:
            path: The file.
            item_name: What is counted, such as "questions".
            actual_count: The count in the file.
            published_count: The count in the published benchmark.
            strict: Also raise for a local file.
        """
        if actual_count == published_count:
            return
        message = f"{path} has {actual_count:,} {item_name}, and the published benchmark has {published_count:,}."
        if path.is_relative_to(get_cache_directory("benchmarks") / "downloaded"):
            raise UserError(
                f"{message} Delete {path.parent} to download it again, or pass a copy with {format_option('data_dir')}."
            )
        if strict:
            raise UserError(f"{message} Replace the file, or remove it to have it downloaded.")
        logger.warning("%s Scores on it cannot be compared with published ones.", message)


def _extract_member(archive: Path, name: str, directory: Path) -> Path | None:
    if not (directory / name).exists():
        extract_archive(archive, directory, str(archive))
    return directory / name if (directory / name).exists() else None


def get_download_directory(download: Download) -> Path:
    """Locate the extracted files of a download.

    Args:
        download: The download.

    Returns:
        A directory in the cache that is unique to its URL.
    """
    url_digest = xxhash.xxh32_hexdigest(download.url.encode())
    return get_cache_directory("benchmarks") / "downloaded" / f"{Path(download.name).stem[:40]}-{url_digest}"


def read_question_ids(path: Path) -> list[int]:
    """Read a JSON file of question ids.

    Args:
        path: A file with a list of ids, an object keyed by id, or a list of question records.

    Returns:
        The ids in file order.
    """
    values, _ = read_json_values(path)
    items: Any = values[0] if len(values) == 1 else None
    try:
        return [int(item["question_id"] if isinstance(item, dict) else item) for item in items]
    except (TypeError, ValueError, KeyError) as error:
        raise UserError(f"{path} is not a list of question ids. Download it again.") from error
