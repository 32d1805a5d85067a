"""PW-VQA: counterfactual inference that subtracts the direct effect of both modalities."""

from torch import Tensor

from hf_debias.objectives.base import SettingDefault
from hf_debias.objectives.baselines.cfvqa import CFVQA
from hf_debias.pathways import Pathways


class PWVQA(CFVQA):
    """CF-VQA with the `possible_worlds` fusion, and with the vision branch in the direct effect: `F(c, q, v)`."""

    paper = "Cross Modality Bias in Visual Question Answering: A Causal View with Possible Worlds VQA"
    setting_defaults = CFVQA.setting_defaults | {
        "fusion": SettingDefault("possible_worlds", as_printed="possible_worlds")
    }

    def _compute_inference_direct_effect(self, pathways: Pathways) -> Tensor:
        _, question_logits, vision_logits = self._get_branch_logits(pathways)
        return self.fuse_logits(self.constant, question_logits, vision_logits)
