import re

from benchmarks import book


def test_the_book_has_the_length_that_was_asked_for(studio, capsys):
    studio.frames["The"] = 2000
    book.main(["--hours", "0.02", "--url", studio.url])
    report = capsys.readouterr().out
    assert re.match(r"0\.02 hours of speech", report)
    assert "extrapolated to 10 hours" in report
    sentences = [text for text in studio.said if text.startswith("The")]
    assert len(set(sentences)) == len(sentences)
    assert {len(text.split()) for text in sentences} == {30}
