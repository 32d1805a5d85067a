"""Benchmark images, which are read from a local copy or downloaded on first use.

Scoring predictions and training on region features require no images, and COCO is 19 GB. Without a local copy, a table
therefore contains the images' future paths in the cache, and `validate_table` downloads them.
"""

import logging
import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from datasets import Dataset, DatasetDict

from hf_debias.cache import get_cache_directory
from hf_debias.data.benchmarks.benchmark_files import BenchmarkFiles, get_download_directory
from hf_debias.data.benchmarks.downloads import Download, DownloadError, ensure_downloaded, is_download_complete
from hf_debias.data.files import walk_directories
from hf_debias.data.images.paths import index_image_files, list_image_ids, set_images_by_id
from hf_debias.data.loading.options import ReadOptions
from hf_debias.errors import UserError, format_option

logger = logging.getLogger(__name__)

COCO_URL = "http://images.cocodataset.org/zips"
VQA_RAD_ARCHIVE = Download(
    "https://github.com/jingweii97/vqa_rad/archive/b55ea1ce322a3b73c795f3d0cb2b5d0554c2c745.zip", megabytes=21
)


@dataclass(frozen=True)
class ImageSet:
    """A collection of images that benchmarks refer to by id.

    Attributes:
        name: Its directory name in the cache.
        archives: Its archives, in download order.
        directory_pattern: A regular expression for the conventional names of its local directories.
        get_file_name: Maps an image id or an archive member's name to the file name in the cache.
    """

    name: str
    archives: tuple[Download, ...]
    directory_pattern: str
    get_file_name: Callable[[str], str]

    @property
    def cache_directory(self) -> Path:
        """The absolute directory that the archives are extracted to."""
        if len(self.archives) == 1:  # VQA-RAD's archive also contains its questions, and is downloaded only once.
            return get_download_directory(self.archives[0]).absolute()
        return get_cache_directory("benchmarks").absolute() / "images" / self.name

    def attach_images(self, tables: DatasetDict, files: BenchmarkFiles, options: ReadOptions) -> DatasetDict:
        """Fill each table's `image` column from its `image_id` column, without downloading.

        Args:
            tables: The benchmark's splits.
            files: The local files, which are searched unless `options.image_dir` is set.
            options: Provides `image_dir`.

        Returns:
            The splits with image paths, which may not exist yet.
        """
        if options.image_dir:
            directories = [directory for directory, _ in walk_directories(options.image_dir, max_depth=2)]
        else:
            name_pattern = re.compile(f"{self.directory_pattern}|images", re.IGNORECASE)
            directories = [
                directory
                for directory, _ in files.directories
                if directory == files.data_dir or name_pattern.fullmatch(directory.name)
            ]
        path_by_id = index_image_files(directories)
        return DatasetDict(
            {name: self._attach_to_table(table, path_by_id, files, options) for name, table in tables.items()}
        )

    def _attach_to_table(
        self, table: Dataset, path_by_id: dict[str, str], files: BenchmarkFiles, options: ReadOptions
    ) -> Dataset:
        ids = list_image_ids(table)
        # If only some images exist locally, nothing is downloaded and validation reports the rest as missing.
        local_directory = next((Path(path_by_id[image_id]).parent for image_id in ids if image_id in path_by_id), None)
        directory = (
            options.image_dir or local_directory or self._find_unextracted_directory(files) or self.cache_directory
        )
        paths = {
            image_id: path_by_id.get(image_id) or f"{directory}{os.sep}{self.get_file_name(image_id)}"
            for image_id in ids
        }
        return set_images_by_id(table, paths)

    def _find_unextracted_directory(self, files: BenchmarkFiles) -> Path | None:
        """Return the directory that a local archive would extract to, so that the archive is not downloaded again."""
        archive = next(filter(None, (files.find_local_file(archive.name) for archive in self.archives)), None)
        if archive:
            logger.warning(
                "The images have not been extracted from %s. Unzip it in the same directory to use them.", archive
            )
        return archive and archive.with_suffix("")

    def download_images(self, paths: Collection[str]) -> None:
        """Download archives until the required images exist.

        Args:
            paths: The required image paths. Those outside `cache_directory` are ignored.
        """
        cache_prefix = f"{self.cache_directory}{os.sep}"
        required_names = {path.removeprefix(cache_prefix) for path in paths if path.startswith(cache_prefix)}
        for archive_index, archive in enumerate(self.archives):
            if not required_names or is_download_complete(archive, self.cache_directory):
                continue
            if self.cache_directory.is_dir() and required_names <= set(os.listdir(self.cache_directory)):  # noqa: PTH208
                return
            try:
                ensure_downloaded(archive, self.cache_directory, self.get_file_name)
            except DownloadError as error:
                archive_list = "\n".join(f"  {archive}" for archive in self.archives[archive_index:])
                raise UserError(
                    f"{error}\nUnzip these archives into a directory, and pass it as {format_option('image_dir')}:\n"
                    f"{archive_list}"
                ) from error


def _get_coco_file_name(id_or_name: str) -> str:
    return f"{id_or_name.rpartition('_')[2].removesuffix('.jpg').zfill(12)}.jpg"


# VQA-CP and VQA-VS mix COCO's train and val images, which an id does not distinguish. The smaller archive is first.
COCO_2014 = ImageSet(
    "coco-2014",
    (Download(f"{COCO_URL}/val2014.zip", 6_600), Download(f"{COCO_URL}/train2014.zip", 13_500)),
    r"(train|val|trainval)201[47]",
    _get_coco_file_name,
)
COCO_2015 = ImageSet("coco-2015", (Download(f"{COCO_URL}/test2015.zip", 13_000),), "test2015", _get_coco_file_name)
RADIOLOGY = ImageSet("vqa-rad", (VQA_RAD_ARCHIVE,), r"VQA.RAD.Image.Folder", str)


def fetch_benchmark_images(paths: Collection[str]) -> None:
    """Download the missing images whose cache paths `ImageSet.attach_images` assigned.

    Args:
        paths: The required image paths. Paths of other images are ignored.
    """
    for image_set in (COCO_2014, COCO_2015, RADIOLOGY):
        image_set.download_images(paths)
