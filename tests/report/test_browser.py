"""The HTML report in a real browser."""

import pytest

from hangdoc.diagnose.pipeline.diagnosis import diagnose
from tests.support.browser import browser, needs_browser
from tests.support.constructed import recorded
from tests.support.jobs import SNAPSHOTS, hangdoc
from tests.support.many import with_odd_ranks
from tests.support.pages import AS_SHOWN, HOSTILE, page_of, spoiled

pytestmark = [pytest.mark.live, needs_browser]

OPEN_ALL = "document.querySelectorAll('details').forEach(each => each.open = true)"
OVERFLOW = "document.documentElement.scrollWidth - innerWidth"
# The lowest ratio, by WCAG's formula, of any text to what lies behind it.
LEAST_CONTRAST = """(() => {
  const luminance = colour => colour.match(/[\\d.]+/g).slice(0, 3).map(each => each / 255)
    .map(each => each <= 0.04045 ? each / 12.92 : ((each + 0.055) / 1.055) ** 2.4)
    .reduce((sum, each, at) => sum + each * [0.2126, 0.7152, 0.0722][at], 0.05);
  const behind = each => (colour => colour === 'rgba(0, 0, 0, 0)' ? behind(each.parentElement) : colour)(
    getComputedStyle(each).backgroundColor);
  const ratios = [...document.body.querySelectorAll(':not(script)')]
    .filter(each => [...each.childNodes].some(node => node.nodeType === Node.TEXT_NODE && node.data.trim()))
    .map(each => luminance(getComputedStyle(each).color) / luminance(behind(each)));
  return Math.min(...ratios.map(ratio => Math.max(ratio, 1 / ratio)));
})()"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("pages")


@pytest.fixture(scope="module")
def chromium(folder):
    with browser(folder) as started:
        yield started


def saved(folder, name, snapshot):
    (folder / name).write_text(page_of(snapshot))
    return folder / name


@pytest.fixture(scope="module")
def small(folder):
    assert hangdoc("analyze", SNAPSHOTS / "speech.json", "--report", folder / "small.html").returncode == 3
    return folder / "small.html"


@pytest.fixture(scope="module")
def large(folder):
    return saved(folder, "large.html", with_odd_ranks("speech", 1250, lambda rank: rank == 7777).look())


def test_the_answer_is_on_the_first_screen_and_nothing_is_loaded(chromium, small):
    chromium.open(small, height=500)
    assert chromium.texts("h2")[0].startswith("Rank 1 skipped trunk.ears")
    assert chromium.value("document.querySelector('mark').getBoundingClientRect().bottom") < 500
    assert (chromium.requests, chromium.complaints) == ([small.as_uri()], [])


@pytest.mark.parametrize("scripts", [True, False])
def test_a_click_on_a_frame_shows_its_source_and_values(chromium, small, scripts):
    chromium.open(small, scripts=scripts)
    frame = ".branch .branch .frame"
    assert len(chromium.texts("#find")) == scripts and chromium.texts(".tree .values") == []
    chromium.click(f"{frame} > summary")
    assert chromium.texts(f"{frame} mark")[0].strip() == "objective = sharded(example)"
    assert "Tensor[2, 5, 24] float32 on ranks 0,2" in chromium.texts(f"{frame} .values")[0]


def test_by_keyboard_from_a_rank_to_its_values(chromium, small):
    def tab_to(selector):
        for _ in range(30):
            chromium.press("Tab")
            if chromium.value(f"document.activeElement.matches('{selector}')"):
                return chromium.value("getComputedStyle(document.activeElement).outlineStyle")
        return None

    chromium.open(small)
    assert tab_to(".cell") == "solid"
    chromium.press("ArrowRight")
    assert "rank 1 suspect gathering trunk.mixer.0" in chromium.texts("#found")[0]
    assert chromium.value("document.querySelectorAll('.cell[tabindex=\"0\"]').length") == 1
    chromium.press("Enter")
    chromium.value("new Promise(done => location.hash ? done() : addEventListener('hashchange', () => done()))")
    chromium.press("Tab", "Enter")
    assert "not seen on rank 1" in chromium.texts(".branch .branch .values")[0]


def test_a_fix_is_copied_with_its_indentation(chromium, small):
    chromium.open(small)
    chromium.value("void (navigator.clipboard.writeText = async text => window.copied = text)")
    chromium.click(".paste button")
    assert chromium.value("copied").splitlines() == diagnose(recorded("speech")).findings[0].fixes[0].edits[0].lines


def test_light_and_dark_are_both_legible(chromium, small):
    backgrounds = set()
    for dark in (False, True):
        chromium.open(small, dark=dark)
        backgrounds.add(chromium.value("getComputedStyle(document.body).backgroundColor"))
        assert chromium.value(LEAST_CONTRAST) >= 4.5
    assert len(backgrounds) == 2


def test_an_arrow_joins_the_ranks_of_its_wait(chromium, folder):
    chromium.open(saved(folder, "stages.html", recorded("p2p-slow-stage")))
    boxes = "[...document.querySelectorAll('{}')].map(each => each.getBoundingClientRect().toJSON())".format
    waiters, arrows = chromium.value(boxes(".waiter")), chromium.value(boxes(".arrow.down"))

    def beside(y):
        return [at for at, box in enumerate(waiters) if box["top"] < y < box["bottom"]]

    assert [(*beside(arrow["top"]), *beside(arrow["bottom"])) for arrow in arrows] == [(0, 1), (1, 2)]


def test_text_from_the_job_stays_text_and_fits_a_phone(chromium, folder):
    chromium.open(page := saved(folder, "hostile.html", spoiled(HOSTILE)), width=320)
    chromium.value(OPEN_ALL)
    chromium.click("#find")
    chromium.type("<img")
    assert chromium.texts("#found")[0].count(f"node01{AS_SHOWN}") == 3
    assert any(f"# {AS_SHOWN}" in line for line in chromium.texts(".tree .line"))
    assert chromium.value("[document.images.length, document.scripts.length]") == [0, 2]
    assert (chromium.requests, chromium.complaints, chromium.value(OVERFLOW)) == ([page.as_uri()], [], 0)


def test_the_policy_would_stop_what_got_through(chromium, small, folder):
    (page := folder / "tampered.html").write_text(small.read_text().replace("<main>", "<main><script>ran = 1</script>"))
    chromium.open(page)
    assert chromium.value("window.ran") is None and "Content Security Policy" in str(chromium.complaints)


def test_ten_thousand_ranks_are_few_elements_and_each_can_be_found(chromium, large):
    chromium.open(large)
    assert chromium.value("document.querySelectorAll('*').length") < 3000
    pin = chromium.box(".pin.suspect")
    chromium.click_at(pin["x"] + pin["width"] / 2, pin["bottom"] + 10)  # where it points
    assert "rank 7777 suspect" in chromium.texts("#found")[0] and "gpu00972" in chromium.texts("#found")[0]
    chromium.click("#find")
    chromium.type("9999")
    assert "rank 9999 reducing gradients" in chromium.texts("#found")[0] and "gpu01249" in chromium.texts("#found")[0]
    chromium.type("9")
    assert chromium.texts("#found") == ["No rank or host of that name was read."] and chromium.complaints == []


def test_without_scripts_a_phone_still_shows_the_odd_host(chromium, large):
    chromium.open(large, width=320, scripts=False)
    odd, usual = chromium.texts(".host")
    assert odd.startswith("gpu00972") and usual.startswith("1,249 hosts alike")
    assert chromium.texts(".cell.suspect") == ["7777\nB"] and chromium.value(OVERFLOW) == 0
