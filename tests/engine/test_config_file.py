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


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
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
    "duplicate": ('{\n"fp16": {"enabled": true,\n"enabled": false}}', "line 3.*'enabled' appears twice"),
    "no colon": ('{\n"train_batch_size" 8\n}', "line 2.*':'"),
    "no value": ('{\n"train_batch_size": ,\n}', "line 2.*value is missing"),
    "open string": ('{\n"optimizer": {"type": "Adam}\n}', "line [23].*Invalid control character"),
    "open comment": ('{\n"train_batch_size": 8\n/* oops\n}', "line 3.*never closed"),
    "cut off": ('{\n"fp16": {"enabled": true}\n', "line 3.*ends too early"),
    "one brace too many": ('{"train_batch_size": 8}\n}', "line 2.*Extra data"),
    # hjson alone reads the rest of the line as one string, and the stage would be lost.
    "python literal": ('{"zero_optimization": {\n"overlap_comm": True, "stage": 3\n}}', "line 2.*'True, "),
    "huge number": ('{\n"train_batch_size": 1e999\n}', "line 2.*too large"),
    "a bad value": ('{"train_batch_size": "many"}', "can't be used:\n.*train_batch_size"),
    "a list": ("[1, 2]", "one JSON object"),
    "deep objects": ('{"a":' * 20_000, "nested too deeply"),
    "deep lists": ("[" * 100_000, "nested too deeply"),
    "large": (" " * 2**20 + "{}", "larger than 256 KiB"),
}


@pytest.mark.parametrize("case", BROKEN)
def test_a_broken_file_is_named_with_line_and_cause(tmp_path, case):
    text, message = BROKEN[case]
    path = tmp_path / "broken.json"
    path.write_text(text)
    with pytest.raises(ValueError, match=f"broken.json.*{message}"):
        Settings(path, world_size=1)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        Settings(str(tmp_path / "absent.json"), world_size=1)
