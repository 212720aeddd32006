"""Missing trainers and hooks. Pillow, whose distribution has another name, plays the trainer."""

import PIL.Image
import pytest

from workflow.integrations.hooks import TrainerError, TrainerPackage

PILLOW = TrainerPackage("PIL", extra="pictures", tried="1.2.3")


def test_a_hook_is_a_module_or_something_in_one():
    assert PILLOW.hook("Image") is PIL.Image
    assert PILLOW.hook("Image.Image", "crop", "resize") is PIL.Image.Image
    assert PILLOW.hook("Image.Image.crop") is PIL.Image.Image.crop


@pytest.mark.parametrize(
    "hook", [["Gone"], ["gone.Image"], ["Image.Gone"], ["Image.Image", "gone"]], ids=".".join
)
def test_a_hook_that_has_gone_names_both_versions(hook):
    found = f"pillow {PIL.__version__} has no PIL.{'.'.join(hook)},"
    with pytest.raises(TrainerError, match=f"{found}.*pillow==1.2.3"):
        PILLOW.hook(*hook)


@pytest.mark.parametrize("is_there", [False, True], ids=["trainer", "its dependency"])
def test_what_is_not_installed_names_the_extra(tmp_path, monkeypatch, is_there):
    if is_there:
        (tmp_path / "a_trainer").mkdir()
        (tmp_path / "a_trainer" / "loop.py").write_text("import a_dependency")
        monkeypatch.syspath_prepend(tmp_path)
    missing = "a_dependency" if is_there else "a_trainer"
    with pytest.raises(ImportError, match=rf"named '{missing}'.*\.\[its-extra\]"):
        TrainerPackage("a_trainer", "its-extra", "1").hook("loop.Trainer")
