"""The report, in a real browser."""

import re
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

import kzoo
from kzoo import analysis
from tests import toys

FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
FLAGS += ["--disable-component-update", "--disable-sync"]
TEXT = "the playing cat eats milk and a dog"


@pytest.fixture(scope="module")
def browser():
    if not (program := next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)):
        pytest.skip("install Chromium to test the report's page")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS)


@pytest.fixture
def show(browser, tmp_path):
    page, faults = browser.new_page(offline=True, viewport={"width": 1400, "height": 1000}), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or faults.append(request.url))

    def show(html):
        (tmp_path / "report.html").write_text(html, encoding="utf-8")
        page.goto((tmp_path / "report.html").as_uri())
        return page

    yield show
    page.close()
    assert not faults


def shown_weights(page):
    return [float(token.get_attribute("title")) for token in page.locator("#keys .token").all()]


def writer(characters):
    tokenizer = kzoo.tokenizers.Characters("".join(sorted(set(characters))))
    return kzoo.tasks.CausalLM(toys.backbone("gpt2", vocab_size=tokenizer.vocab_size), tokenizer)


@pytest.mark.slow
def test_by_mouse(make, show):
    report = analysis.explain(make("bert"), TEXT)
    page, layer = show(report.html()), report.attention["encoder"][1]
    assert page.locator("#queries").inner_text() == f"[CLS] {TEXT} [SEP]"
    assert page.locator("#queries .token").all_inner_texts()[2:4] == ["play", "ing"]
    expect(page.locator("#cut")).to_be_hidden()
    page.get_by_label("Layer 1, head 2", exact=True).first.click()
    page.locator("#queries .token").nth(4).hover()
    views = {
        "Raw": layer.weights[2],
        "Effective": layer.effective[2],
        "Attribution": report.attribution["encoder"].shares[1],
    }
    for view, expected in views.items():
        page.get_by_role("radio", name=view).check()
        np.testing.assert_allclose(shown_weights(page), expected[4], atol=6e-4)
        assert "not show" in page.locator("#meaning").inner_text()
    assert "standard error" in page.locator("#note").inner_text()
    scores = [float(token.get_attribute("title")) for token in page.locator("#influence .token").all()]
    np.testing.assert_allclose(scores, report.influence.scores, atol=6e-4)


@pytest.mark.slow
def test_by_keyboard_past_a_removed_head(make, show):
    report = analysis.explain(analysis.remove_heads(make("bert"), ["encoder.1.1"]), TEXT, probes=0)
    page = show(report.html())
    for key in ["Tab", "ArrowRight", "Tab", "ArrowDown", "ArrowRight", "Tab", "End", "ArrowLeft"]:
        page.keyboard.press(key)
    assert page.locator("#chosen").inner_text() == "Layer 1, head 2"
    assert page.locator("#readout").inner_text().startswith("dog → ")
    assert "dimension 7" in page.locator("#note").inner_text()  # 11 tokens, and a head of width 4
    np.testing.assert_allclose(shown_weights(page), report.attention["encoder"][1].effective[1, -2], atol=6e-4)


@pytest.mark.slow
def test_a_translators_alignment_in_a_notebook(make, show):
    report = analysis.explain(make("transformer"), "a cat", "dog")
    frame = show(f"<body>{report._repr_html_()}</body>").frame_locator("iframe")
    expect(frame.locator("#queries .token")).to_have_count(4)
    assert frame.locator("#queries .token").all_inner_texts()[:3] == list("dog")
    np.testing.assert_allclose(shown_weights(frame), report.attention["cross"][0].weights[:, 0].mean(0), atol=6e-4)
    frame.get_by_role("radio", name="Attribution").check()
    np.testing.assert_allclose(shown_weights(frame), report.attribution["decoder"].shares[0, 0], atol=6e-4)
    frame.get_by_role("radio", name="Source to source").check()
    np.testing.assert_allclose(shown_weights(frame), report.attribution["encoder"].shares[0, 0], atol=6e-4)


@pytest.mark.slow
def test_text_stays_text_and_a_cut_is_told(show):
    nasty = "</script><script>document.title='x'</script><!--<b>$data&amp;\"`${1}`"
    tokenizer = kzoo.tokenizers.WordPiece([*toys.SPECIALS, nasty, "a"], conventions={"added": [{"token": nasty}]})
    model = kzoo.tasks.Classifier(toys.backbone(), tokenizer, [nasty, "b"])
    page = show(analysis.explain(model, f"{nasty} a a a a a", label=nasty, max_tokens=5, probes=0).html())
    assert page.title() == "Attention report" and page.locator("script").count() == 2
    assert page.locator("#queries .token").nth(1).text_content() == nasty
    assert nasty in page.locator("#influence-meaning").text_content()
    assert "3 of its tokens are left out" in page.locator("#cut").inner_text()


@pytest.mark.slow
def test_right_to_left_text_runs_from_the_right(show):
    text = "שלום עולם ab"
    page = show(analysis.explain(writer(text), text, probes=0).html())
    places = [token.bounding_box()["x"] for token in page.locator("#queries .token").all()]
    assert places[:10] == sorted(places[:10], reverse=True) and places[10] < places[11] < places[9]
    page.locator("#queries .token").first.press("ArrowLeft")
    assert page.locator("#readout").inner_text().startswith("ל")


@pytest.mark.slow
def test_the_corpus_plots_and_the_arrays(make, show, tmp_path):
    model = make("modern")
    survey = analysis.survey_corpus(model, [text for text, _ in toys.reviews(10)], attributed=1)
    report = analysis.explain(model, TEXT, survey=survey)
    page = show(report.html())
    assert [image.evaluate("x => x.naturalWidth") for image in page.locator("figure img").all()] == [832] * 5
    assert all(re.search(r"et al\..*Here: ", x, re.DOTALL) for x in page.locator("figcaption").all_inner_texts())
    report.save(tmp_path / "new/arrays.npz")
    arrays = np.load(tmp_path / "new/arrays.npz")
    np.testing.assert_array_equal(arrays["encoder.1.effective"], report.attention["encoder"][1].effective)
    assert arrays["encoder.tokens"][1] == "the" and arrays["survey.roles.heads"][-1] == "encoder.1.3"


def test_bytes_and_hidden_characters_are_shown_readably():
    tokenizer = kzoo.tokenizers.ByteLevelBPE.train(["ab ab ab"], 258)
    model = kzoo.tasks.CausalLM(toys.backbone("gpt2", vocab_size=tokenizer.vocab_size), tokenizer)
    labels = analysis.explain(model, "abé\n\u202e", probes=0, steps=3).tokens["decoder"]
    assert labels.pieces == ["ab", "·", "é", "↵", "·", "·", "‹202E›"]


def recurrent(preset, task=kzoo.tasks.Seq2Seq, *arguments, **options):
    tokenizer = kzoo.tokenizers.Words(["\n", "the", "cat", "eats", "."])
    model = task(toys.backbone(preset, layers=1), tokenizer, *arguments, **options)
    model.set_weights([0.4 * toys.normal(*weight.shape) for weight in model.weights])
    return model


def highlighted(page):
    return [float(token.get_attribute("title")) for token in page.locator("#highlights .token").all()]


@pytest.mark.slow
def test_a_summarisers_alignment_and_copied_words(show):
    report = analysis.explain(recurrent("pointer-generator"), "the cat sees Zoë.", "Zoë eats cat", steps=3)
    page = show(report.html())
    assert page.locator("#keys").inner_text() == "the cat sees Zoë. </s>"
    assert page.locator("#highlights .tokens").inner_text() == "Zoë eats cat </s>"
    np.testing.assert_allclose(shown_weights(page), report.alignment[0, 0], atol=6e-4)
    only_copied, only_written, either, _ = highlighted(page)
    assert (only_copied, only_written) == (1, 0) and 0 < either < 1


@pytest.mark.slow
def test_a_dialogues_words_and_turns(show):
    report = analysis.explain(recurrent("hran"), "the cat\neats", "the cat", steps=3)
    page = show(report.html())
    page.get_by_role("radio", name="Words").check()
    assert sum(shown_weights(page)) == pytest.approx(2, abs=0.01)
    page.get_by_role("radio", name="Turns").check()
    np.testing.assert_allclose(shown_weights(page), report.arrays()["turn_weights"][0], atol=6e-4)


@pytest.mark.slow
def test_a_documents_words_and_sentences(show):
    model = recurrent("han", kzoo.tasks.Classifier, ["a", "b"])
    report = analysis.explain(model, "the cat eats. the cat.")
    page = show(report.html())
    expect(page.locator("#maps")).to_be_hidden()
    assert page.locator("#highlights .tokens").all_inner_texts() == ["<s> the cat eats.", "the cat. </s>"]
    assert sum(x.evaluate("x => x.value") for x in page.locator("meter").all()) == pytest.approx(1)
    np.testing.assert_allclose(highlighted(page), report.views["word_weights"].weights, atol=6e-4)
    assert abs(report.influence.gap) < 0.01 * abs(report.influence.value - report.influence.baseline)
    for study in (analysis.attention_maps, analysis.hidden_attribution, analysis.survey_corpus, analysis.remove_heads):
        with pytest.raises(kzoo.InputError, match="han model has no heads"):
            study(model, "the cat")


@pytest.mark.slow
def test_any_classifier_may_pool_by_attention(tokenizer, show, tmp_path):
    kzoo.save(kzoo.tasks.Classifier(toys.backbone("bert-mini"), tokenizer, ["a", "b"], pooling="attention"), tmp_path)
    model = kzoo.load(tmp_path)
    inputs = tokenizer.pack([TEXT], seq_len=14)
    weights = highlighted(show(analysis.explain(model, TEXT, probes=0, steps=3).html()))
    pooled = weights @ model.backbone(inputs)["sequence_output"].numpy()[0, : len(weights)]
    np.testing.assert_allclose(model(inputs)[0], pooled @ model.logits.kernel.numpy(), atol=1e-3)
    with pytest.raises(kzoo.InputError, match="pooling=attention"):
        kzoo.formats.to_huggingface(model, tmp_path / "theirs")
