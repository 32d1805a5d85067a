"""What the files of earlier releases omit."""

# Settings that were added after the first release, each with the value that describes the earlier behavior.
VALUES_BEFORE_SETTING_EXISTED: dict[str, object] = {
    "reweighting": 0.0,
    "curriculum_within_answers": False,
    "system_prompt": None,
    "questions_containing_prompt": 0,
    "pixel_scale": {},
}
