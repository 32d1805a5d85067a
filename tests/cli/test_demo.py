import tiny
from hf_debias.cli import demo, main
from hf_debias.data.benchmarks.synthetic_scenes import load_scenes


def test_demo_compares_both_methods_and_prints_report_path_last(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(demo, "load_scenes", lambda: load_scenes(train_images=8, test_images=6))
    main(
        [
            "demo",
            f"--model_name_or_path={tiny.get_model_options('smolvlm')['model_name_or_path']}",
            f"--output_dir={tmp_path}",
        ]
    )
    output = capsys.readouterr().out
    assert all(expected in output.lower() for expected in ("sft", "augi", "with the prior", "against the prior"))
    assert output.strip().endswith(str(tmp_path / "report.html"))
    assert "data:image/" in (tmp_path / "report.html").read_text()
