from engine.studies.loading import load_reports
from engine.studies.tasks import FULL


def send_keys(tui, *keys):
    for key in keys:
        tui.app.simulate_key(key)


async def test_keys_wait_for_loading_screen(open_lab):
    async with open_lab((80, 24), tab="explain") as tui:
        send_keys(tui, "5", *["down"] * 6, "enter")
        await tui.wait_for_workers()
        assert tui.screen.get_command_line() == f"lab report {load_reports((), FULL)[6].name}"


async def test_keys_reach_modal_that_earlier_key_opens(open_lab):
    async with open_lab((80, 24), model="simulator") as tui:
        send_keys(tui, "l", "end", "enter", *"trap", "enter", "exclamation_mark")
        await tui.wait_until("--room trap")
