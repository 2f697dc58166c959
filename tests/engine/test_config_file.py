"""Config files as people save them, and broken ones."""

import pytest

from deepcompile.integrations._deepspeed.config import Settings

TEXT = """{
  // größer ist besser
  "train_batch_size": "8",  # in quotes
  /* a block
     comment */
  "gradient_clipping": "0.5",
  "bf16": {"enabled": "true",},
  "optimizer": {"type": "Adam", "params": {"lr": "3e-4", "betas": ["0.9", 0.95,]}},
  "zero_optimization": {"stage": "2", "reduce_bucket_size": 5e8},
}
"""


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\r")]
)
def test_a_file_as_people_save_it(tmp_path, encoding, newline):
    path = tmp_path / "ds config.json"
    path.write_text(TEXT, encoding, newline=newline)
    config = Settings(path, world_size=2)
    assert config["train_micro_batch_size_per_gpu"] == 4
    assert config["gradient_clipping"] == 0.5
    assert config["bf16.enabled"] is True
    assert config["optimizer.params"] == {"lr": 3e-4, "betas": [0.9, 0.95]}
    assert config["zero_optimization.stage"] == 2
    assert config["zero_optimization.reduce_bucket_size"] == 500_000_000


BROKEN = {
    "duplicate": ('{\n"fp16": {"enabled": true,\n"enabled": false}}', "'enabled' appears twice.*line 3"),
    "no colon": ('{\n"train_batch_size" 8\n}', "':'.*line 2"),
    "no value": ('{\n"train_batch_size": ,\n}', "line 2"),
    "open string": ('{\n"optimizer": {"type": "Adam}\n}', "Invalid control character.*line [23]"),
    "open comment": ('{\n"train_batch_size": 8\n/* oops\n}', "never closed"),
    "cut off": ('{\n"fp16": {"enabled": true}\n', "eof.*line [34]"),
    "one brace too many": ('{"train_batch_size": 8}\n}', "Extra data.*line 2"),
    # hjson alone reads the rest of the line as one string, and the stage would be lost.
    "python literal": ('{"zero_optimization": {\n"overlap_comm": True, "stage": 3\n}}', "'True, .*line 2"),
    "huge number": ('{\n"train_batch_size": 1e999\n}', "infinity"),
    "a bad value": ('{"train_batch_size": "many"}', "can't be used:\n.*train_batch_size"),
    "a list": ("[1, 2]", "one JSON object"),
    "deep objects": ('{"a":' * 20_000, "recursion depth"),
    "large": (" " * 2**20 + "{}", "larger than 256 KiB"),
}


@pytest.mark.parametrize("case", BROKEN)
def test_a_broken_file_is_named_with_line_and_cause(tmp_path, case):
    text, message = BROKEN[case]
    path = tmp_path / "broken.json"
    path.write_text(text)
    with pytest.raises(ValueError, match=f"broken.json.*{message}"):
        Settings(path, world_size=1)
