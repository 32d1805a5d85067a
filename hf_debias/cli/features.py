"""Store region features for UpDn, SAN, S-MRL and LXMERT: from feature files, or from a data set's images."""

import argparse
import logging
from collections.abc import Sequence
from itertools import batched
from pathlib import Path

from accelerate.utils import send_to_device
from tqdm.auto import tqdm

from hf_debias.cli.arguments.data import DATA_GROUP, add_data_arguments, load_splits, select_split
from hf_debias.cli.arguments.parser import CommandParser
from hf_debias.data import get_column
from hf_debias.data.images.decoding import DECODER_VERSION
from hf_debias.data.images.identity import index_references
from hf_debias.data.images.records import fit_scale_on_records
from hf_debias.data.validation import inspect_table
from hf_debias.errors import UserError
from hf_debias.features.detector_extractor import DEFAULT_DETECTOR
from hf_debias.features.extractor import ExtractorOptions
from hf_debias.features.image_encoder import IMAGE_BATCH_SIZE
from hf_debias.features.region_files import read_regions
from hf_debias.features.region_loader import check_unambiguous_ids
from hf_debias.features.region_provenance import create_provenance, is_entry_current, matches_content, matches_path
from hf_debias.features.region_provider import load_extractor
from hf_debias.features.region_store import METADATA_FILE, RegionStore, StoreMetadata
from hf_debias.model import resolve_device
from hf_debias.outputs.directories import DirectoryLayout, OutputDirectory

logger = logging.getLogger(__name__)


def main(argv: Sequence[str]) -> None:
    """Run `hf-debias features`.

    Args:
        argv: The arguments after the command's name.
    """
    parser = CommandParser(prog="hf-debias features", description=__doc__)
    parser.add_argument("--output", type=Path, required=True, help="The directory to create or extend.")
    parser.add_argument("--files", type=Path, nargs="+", help="Bottom-up TSV, LXMERT TSV or HDF5 files to read.")
    parser.add_argument(
        "--index", type=Path, help="Maps image ids to an HDF5 file's rows. Default: the index in its directory."
    )
    parser.add_argument(
        "--feature_model", help=f"With --dataset: a DETR, or a vision model for a grid. Default: {DEFAULT_DETECTOR}."
    )
    parser.add_argument("--device", help="Such as cpu or cuda:1. Default: the accelerator, if there is one.")
    add_data_arguments(parser, required=False)
    args = parser.parse_args(argv)
    if bool(args.files) == bool(args.dataset) or (args.files and args.feature_model):
        raise UserError("Pass either --files, to read features, or --dataset and --feature_model, to extract them.")
    if args.index and len(args.files or ()) != 1:
        raise UserError("--index applies to a single HDF5 file. Read the files one at a time into the same --output.")
    if args.files:
        parser.check_unset(args, ["device", *parser.list_group_options(DATA_GROUP)], "with --files")
    args.output = args.output.expanduser()
    output = OutputDirectory(args.output, DirectoryLayout(()))
    with output.claim(create=True):
        if not output.is_empty() and not (args.output / METADATA_FILE).is_file():
            raise UserError(f"{args.output} contains other files. Set --output to a new or empty directory.")
        added_count, image_count = (
            _import_files(args.files, args.index, args.output) if args.files else _extract_features(args)
        )
    logger.info(
        f"Stored the features of {added_count:,} images in {args.output}; "
        f"{image_count - added_count:,} were already stored. "
        f"To train on them: hf-debias train --features {args.output} ..."
    )


def _import_files(files: list[Path], index_path: Path | None, output_directory: Path) -> tuple[int, int]:
    """Return the number of images that were added to the store, and the number in `files`."""
    if missing_paths := [path for path in files if not path.is_file()]:
        raise UserError(f"{missing_paths[0]} does not exist. Check the path.")
    store, added_count, image_count = None, 0, 0
    for path, images in [(path, read_regions(path, index_path)) for path in files]:
        previous_count = image_count
        for image_id, regions in tqdm(images, desc=path.name, unit="image", disable=None):
            store = store or RegionStore.open_for_import(output_directory, image_id, regions)
            added_count, image_count = added_count + store.add_imported(image_id, regions), image_count + 1
        if image_count == previous_count:
            raise UserError(f"{path} contains no features. Download it again.")
    return added_count, image_count


def _extract_features(args: argparse.Namespace) -> tuple[int, int]:
    """Return the number of images that were added to the store, and the number in the data set."""
    splits = load_splits(args)
    tables = {args.split: select_split(splits, args.split, "test")} if args.split else splits
    inspections = {
        name: inspect_table(table, skip_invalid=args.skip_invalid, need_answers=False) for name, table in tables.items()
    }
    records = {path: record for inspection in inspections.values() for path, record in inspection.image_records.items()}
    references = index_references(*(inspection.table for inspection in inspections.values()))[1]
    check_unambiguous_ids(references)
    paths = {image_id: path for path, image_id in references}
    device = resolve_device(args.device)
    extractor = load_extractor(args.feature_model or DEFAULT_DETECTOR, ExtractorOptions(device, None, {}))
    store = RegionStore.open_for_writing(
        args.output,
        StoreMetadata(
            extractor.feature_size, True, extractor.name, extractor.fingerprint, decoder_version=DECODER_VERSION
        ),
    )

    # Other splits set the bounds only for a sample type that the training images lack.
    pixel_scale = fit_scale_on_records(records, paths.values())
    if "train" in inspections:
        pixel_scale |= fit_scale_on_records(records, get_column(inspections["train"].table, "image"))
    extractor.loader.pixel_scale = pixel_scale | store.metadata.pixel_scale
    pending_ids = [image_id for image_id, path in paths.items() if _needs_extraction(store, image_id, path)]
    store.extend_pixel_scale(pixel_scale)
    with tqdm(total=len(pending_ids), desc="Extracting", unit="image", disable=None) as progress:
        for image_ids in batched(pending_ids, IMAGE_BATCH_SIZE, strict=False):
            inputs = send_to_device([extractor.loader(paths[image_id]) for image_id in image_ids], device)
            for image_id, regions in zip(image_ids, extractor.encode(inputs, device), strict=True):
                pixel_range = records[paths[image_id]].pixel_range
                applied_scale = (
                    {pixel_range.sample_type: extractor.loader.pixel_scale[pixel_range.sample_type]}
                    if pixel_range
                    else {}
                )
                store.put(image_id, regions | create_provenance(paths[image_id], applied_scale))
            progress.update(len(image_ids))
    return len(pending_ids), len(paths)


def _needs_extraction(store: RegionStore, image_id: str, path: str) -> bool:
    """Return whether the entry is missing or stale. Raise `UserError` if it belongs to another file."""
    entry = store.get(image_id)
    if entry and is_entry_current(entry, path, store.metadata.pixel_scale):
        return False
    if entry and not matches_content(entry, path) and not matches_path(entry, path):
        raise UserError(
            f"{store.directory} contains an image other than {path} under image_id {image_id!r:.200}. Give each "
            "image an image_id that is unique across all splits, or set --output to a new directory."
        )
    return True
