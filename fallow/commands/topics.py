"""`fallow topics`: what a site that creates its own topics must create."""

import shlex

from fallow.options import Config, Format, Kafka, Output, echo_json, settings_of


def topics(config: Config = None, kafka: Kafka = None, output: Output = Format.TEXT) -> None:
    """Print the commands that create Fallow's topics, for a site that creates its own."""
    from connectors.bus.kafka_topics import DEFAULT_REPLICATION, topic_config
    from fallow.storage import topic_specs

    settings = settings_of(config, kafka)
    brokers = settings.kafka.brokers = settings.kafka.brokers or "HOST:PORT"
    replication = settings.kafka.replication or DEFAULT_REPLICATION
    if output is Format.JSON:
        echo_json(
            [
                {
                    "name": spec.name,
                    "partitions": spec.partitions,
                    "replication_factor": replication,
                    "config": topic_config(spec, replication),
                }
                for spec in topic_specs(settings)
            ]
        )
        return
    for spec in topic_specs(settings):
        words = ["kafka-topics.sh", "--bootstrap-server", brokers, "--create", "--topic", spec.name]
        words += ["--partitions", str(spec.partitions), "--replication-factor", str(replication)]
        words += [
            word
            for key, value in topic_config(spec, replication).items()
            for word in ("--config", f"{key}={value}")
        ]
        print(shlex.join(words))
