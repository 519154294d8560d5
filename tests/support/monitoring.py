"""Reads a running Fallow's metrics and health, as Prometheus and a kubelet would."""

import re
from collections import Counter
from urllib.error import HTTPError

from prometheus_client.parser import text_string_to_metric_families

from tests.support.command import eventually
from tests.support.processes import open_url


class Monitor:
    def __init__(self, url):
        self.url = url

    @classmethod
    def of(cls, log_file):
        """Of the process that logs there."""
        found = eventually(lambda: re.search(r"metrics are at (\S+)/metrics", log_file.read_text()), "a port")
        return cls(found[1])

    def get(self, path):
        """The status and the text."""
        try:
            response = open_url(self.url + path)
        except HTTPError as refusal:
            response = refusal
        with response:
            return response.status, response.read().decode()

    def is_ready(self):
        return self.get("/readyz")[0] == 200

    def trouble(self, check):
        """Why the check fails, or None."""
        status, text = self.get(f"/readyz/{check}")
        assert status in (200, 503), text
        return text.strip().removeprefix(f"{check}: ") if status == 503 else None

    def samples(self):
        families = text_string_to_metric_families(self.get("/metrics")[1])
        return [sample for family in families for sample in family.samples]

    def sums(self, name, by):
        """As `sum by (by) (name) > 0`."""
        sums = Counter()
        for sample in self.samples():
            if sample.name == name:
                sums[sample.labels[by]] += sample.value
        return dict(+sums)
