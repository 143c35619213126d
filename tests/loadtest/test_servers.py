import pytest

from loadtest import servers


@pytest.mark.parametrize("program", ["java", "go"])
def test_a_test_is_skipped_by_the_name_of_a_program_that_cannot_be_installed(
    need, program, tmp_path, monkeypatch
):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(servers, "_HOME", tmp_path / "servers")
    with pytest.raises(pytest.skip.Exception, match=f"^{program} is missing"):
        need(program)
