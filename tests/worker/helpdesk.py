"""What a helpdesk does with tickets: it opens them, exports them and runs commands."""

import csv
import json


def get_report(stack, *arguments):
    process = stack.run_command(*arguments, "--json")
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def make_event(ticket):
    return {"id": ticket["id"], "features": ticket["features"]}


def write_csv(path, tickets):
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "text", "channel", "label"])
        for ticket in tickets:
            writer.writerow([ticket["id"], *ticket["features"].values(), ticket["label"]])
    return path
