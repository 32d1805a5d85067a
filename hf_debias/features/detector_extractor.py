"""Region features from DETR, of "End-to-End Object Detection with Transformers"."""

import math
from functools import partial

import torch
from PIL import ImageOps
from PIL.Image import Image
from torch import Tensor
from torchvision.ops import box_convert, nms, roi_align
from torchvision.transforms.functional import pil_to_tensor
from transformers import AutoImageProcessor, DetrForObjectDetection

from hf_debias.features.extractor import ExtractorOptions, RegionExtractor
from hf_debias.features.image_encoder import Tensors, compute_fingerprint

DEFAULT_DETECTOR = "facebook/detr-resnet-50"
MAX_REGIONS = 36  # as in the bottom-up features
NMS_IOU_THRESHOLD = 0.7


class DetectorExtractor(RegionExtractor):
    """Averages the feature map over the entire image and over each of the highest-scoring detections.

    DETR's object queries are trained to give a class and a box, so the features come from its convolutional
    network, as the bottom-up features do.

    Args:
        name: The model's Hub id or directory.
        options: How to load it.
    """

    def __init__(self, name: str, options: ExtractorOptions) -> None:
        self.model = DetrForObjectDetection.from_pretrained(name, dtype=torch.float32, **options.hub_keywords)
        self.model.to(options.device).eval().requires_grad_(False)
        self.processor = AutoImageProcessor.from_pretrained(name, **options.hub_keywords)
        size, normalization = dict(self.processor.size), (self.processor.image_mean, self.processor.image_std)
        settings = "detector", MAX_REGIONS, NMS_IOU_THRESHOLD, size, *map(list, normalization)
        super().__init__(
            name,
            options,
            partial(_preprocess_image, max(size.values())),
            self.model.model.backbone.intermediate_channel_sizes[-1],
            compute_fingerprint([self.model], *settings),
        )

    def extract_regions(self, images: list[Tensors]) -> list[Tensors]:
        # Images run one by one, because padding to a common size would make their features depend on the batch.
        return [self._detect_regions(image["pixels"]) for image in images]

    def _detect_regions(self, pixels: Tensor) -> Tensors:
        inputs = self.processor(pixels, input_data_format="channels_first", return_tensors="pt").to(self.model.device)
        feature_maps = []
        with self.model.model.backbone.register_forward_hook(lambda _, __, levels: feature_maps.append(levels[-1][0])):
            outputs = self.model(**inputs)
        object_scores = 1 - outputs.logits[0].softmax(-1)[:, -1]
        boxes = box_convert(outputs.pred_boxes[0], "cxcywh", "xyxy").clamp(0, 1)
        selected_indices = nms(boxes, object_scores, NMS_IOU_THRESHOLD)[: MAX_REGIONS - 1]
        boxes = torch.cat([boxes.new_tensor([[0, 0, 1, 1]]), boxes[selected_indices]])
        height, width = feature_maps[0].shape[-2:]
        cells = roi_align(feature_maps[0], [boxes * boxes.new_tensor([width, height] * 2)], output_size=1, aligned=True)
        return {"features": cells.flatten(1), "boxes": boxes}


def _preprocess_image(max_side: int, image: Image) -> Tensors:
    """Return uint8 pixels. As floats, a batch of hundreds of images at the detector's size would take gigabytes."""
    if (min_side := math.ceil(max(image.size) / max_side)) > min(image.size):  # or a side would shrink to 0 pixels
        image = image.resize((max(image.width, min_side), max(image.height, min_side)))
    if max(image.size) > max_side:
        image = ImageOps.contain(image, (max_side, max_side))
    return {"pixels": pil_to_tensor(image)}
