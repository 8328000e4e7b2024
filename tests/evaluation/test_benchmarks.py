import json
import shutil
from pathlib import Path

import lm_eval.tasks
import pytest
from huggingface_hub import snapshot_download
from PIL import Image

from conf.errors import UserError
from conf.settings import compose_settings
from evaluation.benchmarks import check_tasks, find_tasks, load_tasks
from evaluation.humaneval import pass_at_k
from tests.support.benchmark_files import rows_of, write_benchmarks, write_rows
from tests.support.corpus import SIZES
from tests.support.forked import python
from tests.support.jobs import command, run_here
from tests.support.reference import stock_processor
from tests.support.tiny_models import load_stock, write_model

NINE = ["MMLU", "GSM8K", "BBH", "C-Eval", "CMMLU", "HumanEval", "HellaSwag", "BoolQ", "AGIEval"]
TASKS = Path(lm_eval.tasks.__file__).parent


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_benchmarks(tmp_path_factory.mktemp("benchmarks"))


def read_scores(folder):
    rows = json.loads((folder / "evaluation.json").read_text())["results"]
    return {(row["task"], row["metric"]): row for row in rows}


def evaluate(folder, *options):
    run_here("stages=[evaluate]", "hardware=cpu", f"output_dir={folder}", *options)
    return read_scores(folder)


@pytest.mark.slow
def test_all_nine_run_offline_from_local_files(data, tmp_path):
    model = write_model("qwen3", tmp_path / "model")
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(100, 200))}))
    options = [f"evaluate.tasks=[{','.join(NINE)}]", f"evaluate.data_dir={data}", "evaluate.limit=2"]
    options += ["stages=[evaluate]", "hardware=cpu", f"model.path={model}", "evaluate.run_code=true", "output_dir=run"]
    result = command(*options, cwd=tmp_path, fresh=True)
    assert result.returncode == 0, result.stderr
    rows, printed = read_scores(tmp_path / "run"), result.stdout
    counts = {task: row["samples"] for (task, _), row in rows.items() if not row["part_of"]}
    subjects = {"mmlu": 57, "bbh": 27, "ceval-valid": 52, "cmmlu": 67, "agieval": 21}
    assert counts == {
        task: 2 * n for task, n in (subjects | dict.fromkeys(["gsm8k", "humaneval", "hellaswag", "boolq"], 1)).items()
    }
    assert all(task in printed for task in counts) and "mmlu_anatomy" not in printed


def own_definitions(data, folder):
    """lm-eval's, with only the data's place changed, and a metric that shows every digit of the log-probabilities."""
    places = {
        "mmlu/default/mmlu_anatomy.yaml": ("parquet", {s: f"cais/mmlu/anatomy/{s}-*" for s in ("test", "dev")}),
        "hellaswag/hellaswag.yaml": ("parquet", dict.fromkeys(("train", "validation"), "hellaswag/data/*")),
        "super_glue/boolq/default.yaml": ("json", dict.fromkeys(("train", "validation"), "super_glue/boolq/*")),
        "gsm8k/gsm8k.yaml": ("json", {split: f"gsm8k/{split}.jsonl" for split in ("test", "train")}),
    }
    for name, (kind, files) in places.items():
        config = {"include": str(TASKS / name), "task": f"own_{Path(name).stem}", "tag": [], "dataset_name": None}
        config |= {"dataset_path": kind, "dataset_kwargs": {"data_files": {s: str(data / f) for s, f in files.items()}}}
        (folder / Path(name).name).write_text(json.dumps(config))
    write_rows(folder / "text.jsonl", rows_of("boolq"))
    rolling = {"task": "own_text", "dataset_path": "json", "dataset_kwargs": {"data_files": str(folder / "text.jsonl")}}
    rolling |= {
        "output_type": "loglikelihood_rolling",
        "test_split": "train",
        "doc_to_text": "",
        "doc_to_target": "passage",
    }
    (folder / "text.yaml").write_text(json.dumps(rolling | {"metric_list": [{"metric": "bits_per_byte"}]}))
    return {
        "own_mmlu_anatomy": "mmlu_anatomy",
        "own_hellaswag": "hellaswag",
        "own_default": "boolq",
        "own_gsm8k": "gsm8k",
    }


@pytest.mark.slow
@pytest.mark.parametrize("in_chat", [False, True])
def test_scores_equal_the_lm_eval_commands(data, tmp_path, in_chat):
    model = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.txt", "model.safetensors"]
    )
    names = own_definitions(data, tmp_path) | {"own_text": "own_text"}
    arguments = ["--model_args", f"pretrained={model},dtype=float32", "--tasks", ",".join(names), "--device", "cpu"]
    arguments += ["--batch_size", "8"]
    arguments += [
        "--include_path",
        tmp_path,
        "--output_path",
        tmp_path / "theirs",
        *["--apply_chat_template"] * in_chat,
    ]
    python("-m", "lm_eval", *arguments).check_returncode()
    results = json.loads(next((tmp_path / "theirs").rglob("results*.json")).read_text())["results"]
    expected = {
        (names[task], metric.removesuffix(",none")): score
        for task, scores in results.items()
        for metric, score in scores.items()
        if "," in metric and "stderr" not in metric
    }
    assert len(expected) == 7 and len(set(expected.values())) > 3
    tasks = f"evaluate.tasks=[mmlu_anatomy,hellaswag,boolq,gsm8k,{tmp_path}/text.yaml]"
    for layout in ["parallel=pp2"] if in_chat else ["parallel=single", "hardware.devices=2"]:
        options = [
            f"model.path={model}",
            tasks,
            f"evaluate.data_dir={data}",
            f"evaluate.chat_template={in_chat}",
            layout,
        ]
        rows = evaluate(tmp_path / layout, *options)
        assert {key: row["score"] for key, row in rows.items()} == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("evaluate.tasks=humaneval", "evaluate.run_code=true"),
        ("evaluate.tasks=boolq evaluate.shots=2", "no train file for boolq"),
        ("evaluate.tasks=mmlu_anatomy evaluate.shots=10", "Lower evaluate.shots"),
        ("evaluate.tasks=mmlu", "no test file for mmlu_virology"),
        ("evaluate.tasks=cmmlu", "no test file for cmmlu_"),
        ("evaluate.tasks=gsm8k", r"test.jsonl, row 6"),
    ],
)
def test_mistakes(data, tmp_path, options, message):
    data = shutil.copytree(data, tmp_path / "data")
    shutil.rmtree(data / "cais/mmlu/virology")
    shutil.rmtree(data / "cmmlu")
    write_rows(data / "cmmlu/test.csv", rows_of("cmmlu"))
    (data / "gsm8k/test.jsonl").write_text((data / "gsm8k/test.jsonl").read_text() + '{"question": }\n')
    with pytest.raises(UserError, match=message):
        check_tasks(compose_settings(f"evaluate.data_dir={data}", *options.split()).evaluate)


@pytest.mark.slow
def test_a_task_with_images_scores_the_stock_models_answers(model_folder, corpus, tmp_path):
    folder, pictures = model_folder("qwen3_vl"), [corpus(True).parent / f"{name}.png" for name in SIZES]
    model, processor, answers = load_stock(folder), stock_processor(folder), []
    asked = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]}]
    for path in pictures:
        text = processor.apply_chat_template(asked, add_generation_prompt=True)
        inputs = processor(text=[text], images=[Image.open(path)], return_tensors="pt")
        answers += processor.batch_decode(
            model.generate(**inputs, max_new_tokens=6)[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True
        )
    assert len(set(answers)) == 3
    rows = [
        {"picture": str(path), "said": answer}
        for path, answer in zip([*pictures, pictures[0]], [*answers, answers[1]], strict=True)
    ]
    write_rows(tmp_path / "rows.jsonl", rows)
    task = {"task": "own", "dataset_path": "json", "dataset_kwargs": {"data_files": str(tmp_path / "rows.jsonl")}}
    task |= {"test_split": "train", "doc_to_image": ["picture"], "doc_to_text": "<image>What?", "doc_to_target": "said"}
    task |= {"generation_kwargs": {"until": ["never"], "max_gen_toks": 6}, "metric_list": [{"metric": "exact_match"}]}
    (tmp_path / "own.yaml").write_text(json.dumps(task))
    options = f"model.path={folder}", f"evaluate.tasks=[{tmp_path}/own.yaml]", "evaluate.chat_template=true"
    assert evaluate(tmp_path / "run", *options)["own", "exact_match"]["score"] == 0.75


def test_a_task_with_images_is_refused_before_any_data_is_read(tmp_path):
    (tmp_path / "seen.yaml").write_text("task: seen\ndataset_path: json\ndoc_to_text: a\ndoc_to_image: [image]\n")
    with pytest.raises(UserError, match="shows the model images"):
        find_tasks(compose_settings(f"evaluate.tasks={tmp_path}/seen.yaml").evaluate)


@pytest.mark.parametrize(("task", "file"), [("boolq", "boolq/validation"), ("mmlu_anatomy", "mmlu/anatomy/test")])
def test_a_table_gives_the_rows_that_json_does(tmp_path, task, file):
    rows, keys = (
        rows_of(file.split("/")[0]),
        compose_settings(f"evaluate.data_dir={tmp_path}", f"evaluate.tasks={task}").evaluate,
    )
    write_rows(tmp_path / f"{file}.csv", rows)
    check_tasks(keys)
    assert list(load_tasks(keys)[1][0].eval_docs) == rows
    write_rows(tmp_path / f"{file}.csv", [*rows, rows[0] | {list(rows[0])[-1]: 7}])
    with pytest.raises(UserError, match=f"row 6 of {task}, the answer 7"):
        check_tasks(keys)


def test_only_a_program_that_gets_through_its_tests_passes():
    programs = ["x = 1", "x = 2", "raise SystemExit(0)", "while True: pass", "x = ("]
    assert pass_at_k(["assert x == 1"], [programs], [1, 5]) == pytest.approx({"pass@1": 0.2, "pass@5": 1})
