"""Random region features, and writers for each published file layout."""

import base64
import json

import h5py
import numpy as np

IMAGE_WIDTH, IMAGE_HEIGHT = 640, 480


def create_random_regions(image_ids, width=24, counts=(3,), seed=0):
    """Map each image id to its features [regions, `width`] and its boxes in normalized coordinates."""
    generator = np.random.default_rng(seed)
    regions = {}
    for index, image_id in enumerate(image_ids):
        region_count = counts[index % len(counts)]
        corners = np.sort(generator.random((region_count, 2, 2), dtype=np.float32), 1)
        regions[image_id] = generator.random((region_count, width), dtype=np.float32), corners.reshape(region_count, 4)
    return regions


def _encode_base64(array, dtype=np.float32):
    return base64.b64encode(np.asarray(array, dtype).tobytes()).decode()


def write_region_file(path, layout, regions):
    """Write `regions` to `path`, with the suffix of `layout`, and return the resulting path."""
    if layout == "hdf5":
        features, boxes = map(np.stack, zip(*regions.values(), strict=True))
        with h5py.File(path := path.with_suffix(".hdf5"), "w") as file:
            file["image_features"] = features
            file["spatial_features"] = np.concatenate([boxes, boxes[..., 2:] - boxes[..., :2]], -1)
        path.with_name(f"{path.stem}_imgid2idx.json").write_text(
            json.dumps({image_id: index for index, image_id in enumerate(regions)})
        )
        return path
    with (path := path.with_suffix(".tsv")).open("w") as file:
        for image_id, (features, boxes) in regions.items():
            labels = [_encode_base64(np.zeros(len(boxes)), dtype) for dtype in (np.int64, np.float32)] * 2
            leading_columns = {
                "bottom-up": [image_id, IMAGE_WIDTH, IMAGE_HEIGHT],
                "lxmert": [f"COCO_val2014_{image_id:012}", IMAGE_HEIGHT, IMAGE_WIDTH, *labels],
            }[layout]
            encoded_boxes = _encode_base64(boxes * ([IMAGE_WIDTH, IMAGE_HEIGHT] * 2))
            print(*leading_columns, len(boxes), encoded_boxes, _encode_base64(features), sep="\t", file=file)
    return path
