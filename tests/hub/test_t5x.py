"""T5X's two layouts of a checkpoint, written here under its names. `benchmarks/t5x_parity.py` reads T5X's own."""

import re
import shutil

import jax
import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp
import pytest
import sentencepiece
import tensorstore
from flax import serialization, traverse_util

from t5x_lite import InputError, load_config, load_model, train
from t5x_lite.pretrained.opening import open_model
from tests.hub.folders import arrays_of, assert_same_arrays


def as_t5x(arrays):
    target = {"token_embedder.embedding": arrays["model.embedding.table"]}
    if "model.head.table" in arrays:
        target["decoder.logits_dense.kernel"] = arrays["model.head.table"].T
    for side in ("encoder", "decoder"):
        own = "self_attention" if side == "decoder" else "attention"
        is_gated = f"model.{side}.layers.mlp.gate.kernel" in arrays
        names = {
            "attention": own,
            "cross_attention": "encoder_decoder_attention",
            "output": "out",
            "down": "wo",
        }
        names |= {
            "gate": "wi_0",
            "up": "wi_1" if is_gated else "wi",
            "attention_norm": f"pre_{own}_layer_norm",
        }
        names |= {f"{part}_norm": f"pre_{part}_layer_norm" for part in ("cross_attention", "mlp")}
        target[f"{side}.{side}_norm.scale"] = arrays[f"model.{side}.final_norm.scale"]
        target[f"{side}.relpos_bias.rel_embedding"] = arrays[f"model.{side}.positions.table"].T
        for name, stack in arrays.items():
            if found := re.fullmatch(rf"model\.{side}\.layers\.(.+)", name):
                theirs = ".".join(names.get(part, part) for part in found[1].split("."))
                target |= {f"{side}.layers_{layer}.{theirs}": array for layer, array in enumerate(stack)}
    return target


def write_classic(folder, target):
    """As the public checkpoints are: vectors lie in the index, and the specs name a bucket that is gone."""
    leaves = {}
    for name, array in target.items():
        gone = {
            "driver": "zarr",
            "kvstore": {"driver": "gcs", "bucket": "t5x-dummy-bucket"},
            "path": f"target.{name}",
        }
        leaves[name] = array if array.ndim == 1 else gone
        if array.ndim > 1:
            spec = {"driver": "zarr", "kvstore": f"file://{folder}/target.{name}/"}
            tensorstore.open(spec, create=True, dtype=array.dtype, shape=array.shape).result()[...] = array
    optimizer = {"target": traverse_util.unflatten_dict(leaves, sep="."), "state": {"step": np.array(3)}}
    (folder / "checkpoint").write_bytes(
        serialization.msgpack_serialize({"version": 3, "optimizer": optimizer})
    )


def write_orbax(folder, target):
    tree = {
        "target": traverse_util.unflatten_dict(jax.device_put(target), sep="."),
        "state": {"step": np.array(3)},
    }
    ocp.PyTreeCheckpointer().save(folder / "state", tree)


@pytest.mark.parametrize(("preset", "write"), [("t5:tiny", write_classic), ("t5_1_1:tiny", write_orbax)])
def test_the_latest_checkpoint_opens_and_exports_without_a_tokenizer(preset, write, random_model, tmp_path):
    model = random_model(preset, num_decoder_layers=1, head_dim=6)
    write(tmp_path / "t5x/checkpoint_10", as_t5x(model.arrays))
    (tmp_path / "t5x/checkpoint_9").mkdir()
    opened = open_model(str(tmp_path / "t5x"))
    assert_same_arrays(arrays_of(opened), model.arrays)
    for name in ("activation", "scale_output", "head_dim", "num_heads"):
        assert opened.config["model"][name] == model.config["model"][name]

    loaded = load_model(tmp_path / "t5x/checkpoint_10", overrides={"mesh.data": 1})
    assert loaded.module.pad_id == 0
    with pytest.raises(InputError, match=r"holds no tokenizer.*tokenizer\.path"):
        loaded.generate("Text")
    assert loaded.export(tmp_path / "out")["class"] == "T5ForConditionalGeneration"
    assert_same_arrays(arrays_of(open_model(str(tmp_path / "out"))), model.arrays)


def test_bfloat16_that_was_saved_as_integers_is_read_as_such(random_model, tmp_path):
    arrays = {name: x.astype(ml_dtypes.bfloat16) for name, x in random_model("t5:tiny").arrays.items()}
    write_classic(tmp_path, {name: x.view(np.uint16) for name, x in as_t5x(arrays).items()})
    assert_same_arrays(arrays_of(open_model(str(tmp_path))), jax.tree.map(np.float32, arrays))


def test_a_lost_chunk_and_another_network_are_refused(random_model, tmp_path):
    write_classic(tmp_path / "t5", target := as_t5x(random_model("t5:tiny").arrays))
    (tmp_path / "t5/target.token_embedder.embedding/0.0").unlink()
    with pytest.raises(InputError, match=r"Cannot read token_embedder\.embedding"):
        arrays_of(open_model(str(tmp_path / "t5")))
    shutil.rmtree(tmp_path / "t5/target.token_embedder.embedding")
    with pytest.raises(InputError, match="as a T5X checkpoint, which may be damaged"):
        open_model(str(tmp_path / "t5"))
    write_classic(tmp_path / "lm", {name: x for name, x in target.items() if not name.startswith("encoder")})
    with pytest.raises(InputError, match="is not T5 as"):
        open_model(str(tmp_path / "lm"))


@pytest.mark.slow
def test_it_trains_on_with_the_tokenizer_that_is_named_and_gains_t5s_sentinels(
    tokenizer_folder, text_file, tmp_path
):
    from tests.hub.folders import RandomModel

    write_classic(tmp_path / "t5x", as_t5x(RandomModel("t5:tiny", tokenizer_folder, 512).arrays))
    keys = {"init_from": str(tmp_path / "t5x"), "data.train": str(text_file), "data.length": 1024}
    keys |= {"train.steps": 1, "train.batch_size": 1, "mesh.data": 1, "data.text_unit": "paragraph"}
    with pytest.raises(InputError, match="holds no tokenizer"):
        train(load_config(overrides=keys | {"data.length": 512}), tmp_path / "run")
    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    sentencepiece.SentencePieceTrainer.train(
        input=text_file, model_prefix=tmp_path / "spiece", vocab_size=100, minloglevel=2, **ids
    )
    keys |= {"tokenizer.path": str(tmp_path / "spiece.model"), "data.length": 32}
    assert train(load_config(overrides=keys), tmp_path / "run").finished
    assert load_model(tmp_path / "run").tokenizer.vocabulary.sentinels[0] == 199


def test_a_tokenizer_that_leaves_no_room_for_sentinels_is_questioned(
    tokenizer_folder, text_file, tmp_path, caplog
):
    from tests.hub.folders import RandomModel

    write_classic(tmp_path / "t5x", as_t5x(RandomModel("t5:tiny", tokenizer_folder, 512).arrays))
    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    pieces = {"vocab_size": 420, "user_defined_symbols": [f"<{number}>" for number in range(320)]}
    sentencepiece.SentencePieceTrainer.train(
        input=text_file, model_prefix=tmp_path / "spiece", minloglevel=2, **ids, **pieces
    )
    tokenizer = open_model(str(tmp_path / "t5x")).tokenizer(str(tmp_path / "spiece.model"))
    assert not tokenizer.vocabulary.sentinels
    assert "420 pieces leave no room for T5's 100 sentinels in the 512 rows" in caplog.text


def test_a_gin_file_is_pointed_to_the_page():
    with pytest.raises(InputError, match=r"coming-from-t5x\.md"):
        load_config("t5x/examples/t5/t5_1_1/base.gin")
