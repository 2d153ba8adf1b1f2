"""The HTML pages: as text, and in Chromium where there is one."""

import html.parser
import runpy
import shutil

import pytest

import tilec
from examples.gemm import gemm
from tests.explain.programs import line_of, square, two_kernels

MARKUP = "<img src=x onerror=\"document.title='ran'\"></script></style>&amp;"
NAMED_ODDLY = f"""
import tilec.language as T

@T.prim_func
def größe(A: T.Tensor((64,), "float32")):
    with T.Kernel(1):
        länge = T.alloc_shared((64,), "float32")
        T.copy(A, länge)  # {MARKUP}
        A[T.get_thread_binding()] = länge[T.get_thread_binding() * 2 % 64]
"""
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api", reason="the browser tests need playwright")
    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    if (executable := next(found, None)) is None:
        pytest.skip("the browser tests need Chromium or Chrome on PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=OFFLINE)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a page from a file. It must log no error, and fetch nothing else."""
    page, problems, path = browser.new_page(viewport={"width": 1280, "height": 800}), [], tmp_path / "page.html"
    page.on("pageerror", problems.append)
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: request.url == path.as_uri() or problems.append(request.url))

    def visit(text):
        path.write_text(text, encoding="utf-8")
        page.goto(path.as_uri())
        return page

    yield visit
    page.close()
    assert problems == []


@pytest.fixture
def odd(tmp_path):
    path = tmp_path / "<b>\"x\" & 'y'.py"
    path.write_text(NAMED_ODDLY, encoding="utf-8")
    return tilec.compile(runpy.run_path(str(path))["größe"], target="sm_80")


def python_row(page, function, text):
    return page.locator(f'#python .linked[data-n="{line_of(function, text)}"]')


def chosen(page, pane):
    return "\n".join(page.locator(f"{pane} .chosen").all_text_contents())


@pytest.mark.parametrize(("target", "product"), [("sm_90a", "wgmma"), ("sm_100a", "tcgen05")])
def test_python_and_cuda_lead_to_each_other(visit, target, product):
    page = visit(tilec.compile(gemm(256, 256, 512), target=target).explain().to_html())
    python_row(page, gemm, "T.gemm(").click()
    assert product in chosen(page, "[data-pane=CUDA]") and "tma_load" not in chosen(page, "[data-pane=CUDA]")
    assert f"{product}.mma" in page.locator("#inspector").inner_text()
    pane, row = (page.locator(x).first.bounding_box() for x in ("[data-pane=CUDA]", "[data-pane=CUDA] .chosen"))
    assert pane["y"] <= row["y"] < pane["y"] + pane["height"]

    page.locator("[data-pane=CUDA] .linked", has_text="tma_load_2d(&a[").click()
    assert chosen(page, "#python").strip().startswith("T.copy(A[")
    page.get_by_role("button", name="PTX").click()
    assert page.locator("[data-pane=PTX]").is_visible() and not page.locator("[data-pane=CUDA]").is_visible()
    assert "cp.async.bulk.tensor" in chosen(page, "[data-pane=PTX]") and ".mma" not in chosen(page, "[data-pane=PTX]")

    page.locator("#operations tr", has_text="TMA store").locator(".line").first.click()
    assert chosen(page, "#python").strip().startswith("T.copy(staged")
    assert page.locator("figure svg").count() >= 2 and page.locator("figure svg").first.bounding_box()["height"] > 200
    assert page.locator("#memory .map").count() == 1 + (target == "sm_100a")

    page.locator(".timeline b:text-is('tensor cores') + .lane button").first.click()
    assert chosen(page, "#python").strip().startswith("T.gemm(")
    assert "TMA" not in page.locator("#decisions").inner_text()
    page.get_by_text("Routine decisions").click()
    assert "TMA" in page.locator("#decisions").inner_text()
    for width in (1280, 400):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_the_call_of_a_macro_stands_for_its_lines_in_a_notebook_too(visit):
    frame = visit(tilec.compile(two_kernels(), target="sm_80").explain()._repr_html_()).frame_locator("iframe")
    python_row(frame, two_kernels, "square(x)").press("Enter")
    assert f"programs.py:{line_of(square, 'T.Parallel')}" in chosen(frame, "[data-pane=CUDA]")


def test_a_comparison_marks_the_changed_word_and_unfolds_the_rest(visit):
    page = visit(tilec.diff(gemm(256, 256, 512), gemm(256, 256, 768)).to_html())
    assert [page.locator(f".sides {side} mark").first.inner_text() for side in (".removed", ".added")] == ["8", "12"]
    shown = page.locator(".sides tr:visible").count()
    page.locator(".fold button").first.click()
    assert page.locator(".sides tr:visible").count() > shown + 3


def test_a_comparison_leads_with_the_kernel_and_marks_its_table(visit):
    a, b = (tilec.compile(gemm(256, 256, 512), target=target) for target in ("sm_80", "sm_90a"))
    page = visit(tilec.diff(a, b).to_html())
    row = page.locator("#what-differs tr", has_text="target")
    assert row.locator("mark").all_inner_texts() == ["sm_80", "sm_90a"]
    assert "__global__" in page.locator(".sides tbody tr").first.inner_text()
    assert "asm volatile" not in page.locator("#source").inner_text()
    page.get_by_text("Helper functions").click()
    assert "asm volatile" in page.locator("#source").inner_text()


def test_the_users_names_are_shown_as_typed(visit, odd):
    page = visit(odd.explain().to_html())
    assert page.title() == "größe for sm_80" and page.locator("img").count() == 0
    assert MARKUP in page.locator("#python").inner_text() and "<b>\"x\" & 'y'.py" in page.locator("header").inner_text()
    page.locator("#python .linked", has_text="T.copy(A").click()
    assert "cp_async" in chosen(page, "[data-pane=CUDA]")


def test_the_users_names_stay_text(odd):
    class Parser(html.parser.HTMLParser):
        def handle_starttag(self, tag, attributes):
            assert tag != "img" and not {name for name, _ in attributes} & {"src", "href", "onerror"}

        def handle_data(self, data):
            texts.append(data)

    for page in (odd.explain().to_html(), tilec.diff(odd, gemm(256, 256, 512), labels=(MARKUP, "b")).to_html()):
        texts = []
        Parser().feed(page)
        assert MARKUP in "".join(texts) and page.count("</script>") == page.count("</style>") == 1
