"""`fallow simulate`."""

from fallow.options import Config, Kafka, Monitoring, settings_of
from fallow.process import run_until_signalled


def simulate(config: Config = None, kafka: Kafka = None, monitoring: Monitoring = None) -> None:
    """Feed a simulated fleet to Kafka, in place of the kubernetes, dcgm and karpenter roles."""
    from fallow.demo.feed import feed

    run_until_signalled(feed(settings_of(config, kafka, monitoring)))
