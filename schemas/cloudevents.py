"""The envelope of every event: CloudEvents 1.0, in structured JSON."""

from typing import Literal

from msgspec import Struct

from schemas.times import Timestamp


class CloudEvent(Struct, kw_only=True, tag_field="type"):
    specversion: Literal["1.0"] = "1.0"
    id: str
    source: str
    subject: str
    time: Timestamp  # the end of the deciding minute
    datacontenttype: Literal["application/json"] = "application/json"
    schemaversion: Literal[1] = 1

    @classmethod
    def type_name(cls) -> str:
        return str(cls.__struct_config__.tag)


def event_source(cluster: str) -> str:
    return f"/fallow/{cluster}"
