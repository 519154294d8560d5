"""Who may read, who may change, and where the dashboard will listen."""

import logging

import pytest

from common.errors import FallowError
from fallow.dashboard import access, sessions
from fallow.dashboard.app import ROUTES, make_app
from fallow.dashboard.routes import MAX_BODY_BYTES, PREFIX
from schemas.records.control import SignedIn
from tests.fallow.dashboard.visits import ADMIN, VIEWER, bearer, configured, control_records, visiting

RULES = [{"name": "all", "reclaim_after": "1h"}]
CHANGES = [route.path.removeprefix(PREFIX) for route in ROUTES if route.method != "GET"]
PROXY = {"addresses": ["127.0.0.1"], "admin_groups": ["gpu-admins"], "admin_users": ["user-1"]}


@pytest.fixture
async def visitor(bus):
    async with visiting(configured(RULES, edit_policies=True), bus) as visitor:
        yield visitor


async def who(visitor, headers=None):
    status, session = await visitor.get("/session", headers)
    return (session["user"], session["role"]) if status == 200 else status


async def test_every_change_refuses_all_but_an_admin_on_the_same_site(visitor, bus):
    async def refusals(headers):
        answers = [await visitor.post(path, {}, headers) for path in CHANGES]
        (refusal,) = {(status, body["error"]) for status, body in answers}
        return "{} {}".format(*refusal)

    assert len(CHANGES) == 8
    assert "403 this change needs the admin role, and anonymous" in await refusals({})
    assert "403 this change needs the admin role, and wall" in await refusals(bearer(VIEWER))
    assert "401 that token is not" in await refusals(bearer(ADMIN + "x"))

    await visitor.sign_in(ADMIN)
    csrf = {"X-CSRF-Token": (await visitor.get("/session"))[1]["csrf_token"]}
    of_another = (await visitor.get("/session", bearer(VIEWER)))[1]["csrf_token"]
    for headers in ({}, {"X-CSRF-Token": of_another}, {"X-CSRF-Token": "é"}):
        assert "403 X-CSRF-Token is missing" in await refusals(headers)
    for headers in (
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site", "Origin": visitor.url},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
    ):
        assert "403 a change may not come from another site" in await refusals(csrf | headers)
    assert "415" in await refusals(csrf | {"Content-Type": "text/plain"})
    assert [type(each) for each in await control_records(configured(), bus)] == [SignedIn]

    for headers in (
        {"Origin": visitor.url},
        {"Sec-Fetch-Site": "same-origin", "Origin": "https://gpu.example"},
    ):
        assert (await visitor.edit("all", csrf | headers, priority=9000))[0] == 202


async def test_a_sign_in_lasts_until_its_time_is_up_or_its_token_is_changed(
    visitor, bus, monkeypatch, caplog
):
    caplog.set_level(logging.DEBUG)
    response = await visitor.sign_in(f" {ADMIN}\n", next="/costs?month=2026-09")
    cookie = response.cookies["fallow-default"]
    assert response.headers["Location"] == "/costs?month=2026-09"
    assert (cookie["httponly"], cookie["samesite"], cookie["secure"]) == (True, "Lax", "")
    assert await who(visitor) == ("ops", "admin")
    assert ADMIN not in cookie.value + caplog.text
    assert "ops signed in" in caplog.text

    visitor.http.cookie_jar.clear()
    sent = {"Cookie": f"fallow-default={cookie.value}"}
    assert await who(visitor, {"Cookie": sent["Cookie"].replace("ops:", "on-call:")}) == (
        "anonymous",
        "viewer",
    )
    async with visiting(configured(), bus) as after_restart:
        assert await who(after_restart, sent) == ("ops", "admin")
    async with visiting(configured(tokens={"ops": {"role": "admin", "token": ADMIN * 2}}), bus) as changed:
        assert await who(changed, sent) == ("anonymous", "viewer")
    later_ms = access.now_ms() + access.SIGN_IN_LASTS_MS
    monkeypatch.setattr(sessions, "now_ms", lambda: later_ms)
    assert await who(visitor, sent) == ("anonymous", "viewer")


async def test_a_sign_in_stays_on_this_site(visitor):
    for target in ("//other.example", "/\\other.example", "https://other.example", "/\t/other.example"):
        assert (await visitor.sign_in(ADMIN, next=target)).headers["Location"] == "/"
    assert (await visitor.sign_in(ADMIN, {"Origin": "https://other.example"})).status == 403
    over_tls = await visitor.sign_in(
        ADMIN, {"Origin": "https://gpu.example", "Sec-Fetch-Site": "same-origin"}
    )
    assert over_tls.cookies["fallow-default"]["secure"]
    failed = await visitor.sign_in("wrong", next="/costs")
    assert (failed.headers["Location"], failed.cookies) == ("/sign-in?failed=1&next=%2Fcosts", {})


async def test_with_no_anonymous_role_reading_needs_a_token_too(bus):
    async with visiting(configured(anonymous="none"), bus) as visitor:
        for route in ROUTES:
            async with visitor.http.request(route.method, route.path) as response:
                assert (response.status, response.headers["WWW-Authenticate"]) == (401, "Bearer")
        assert (await visitor.get(f"/session?token={ADMIN}"))[0] == 401
        assert await who(visitor, bearer(VIEWER)) == ("wall", "viewer")
        async with visitor.http.get("/costs", allow_redirects=False) as response:
            assert response.headers["Location"] == "/sign-in?next=/costs"


async def test_a_proxy_is_believed_only_at_its_address(bus):
    member = {"X-Forwarded-User": "user-2", "X-Forwarded-Groups": "staff, gpu-admins"}
    async with visiting(configured(proxy=PROXY), bus) as visitor:
        assert await who(visitor, member | bearer("meant-for-the-proxy")) == ("user-2", "admin")
        assert await who(visitor, member | {"X-Forwarded-Groups": "gpu-admins-not"}) == ("user-2", "viewer")
        assert await who(visitor, {"X-Forwarded-User": "user-1"}) == ("user-1", "admin")
        assert await who(visitor, [("X-Forwarded-User", "user-1"), ("X-Forwarded-User", "user-2")]) == 400
        assert await who(visitor) == 401
        assert "X-CSRF-Token" in (await visitor.post("/policies/reset", {}, member))[1]["error"]
    async with visiting(configured(proxy=PROXY | {"addresses": ["192.0.2.0/24"]}), bus) as visitor:
        assert await who(visitor, member | {"X-Forwarded-For": "192.0.2.1"}) == 401
    async with visiting(configured(), bus) as visitor:
        assert await who(visitor, member) == ("anonymous", "viewer")


async def test_a_proxys_large_cookies_pass(bus):
    cookies = "; ".join(f"_oauth2_proxy_{part}={'x' * 4000}" for part in range(4))
    async with visiting(configured(proxy=PROXY), bus) as visitor:
        assert await who(visitor, {"X-Forwarded-User": "user-1", "Cookie": cookies}) == ("user-1", "admin")


async def test_on_loopback_another_host_name_is_refused(bus):
    async with visiting(configured(hosts=["GPU.example"], url="https://link.example/"), bus) as visitor:
        for host in ("localhost:9000", "[::1]:9000", "[::1]", "127.0.0.1", "gpu.example", "link.example"):
            assert await who(visitor, {"Host": host}) == ("anonymous", "viewer")
        for host in ("other.example", "localhost.other.example:80", "127.0.0.1.other.example"):
            assert await who(visitor, {"Host": host}) == 403


async def test_another_site_may_link_but_not_fetch(visitor):
    for site in ("cross-site", "same-site"):
        assert await who(visitor, {"Sec-Fetch-Site": site, "Sec-Fetch-Dest": "image"}) == 403
        link = {"Sec-Fetch-Site": site, "Sec-Fetch-Dest": "document"}
        assert await who(visitor, link) == ("anonymous", "viewer")
    preflight = {"Origin": "https://other.example", "Access-Control-Request-Method": "POST"}
    async with visitor.http.options("/api/v1/actions/reclaim", headers=preflight) as response:
        assert response.status == 403
        assert "Access-Control-Allow-Origin" not in response.headers


async def test_the_open_paths_lead_to_nothing_else(bus):
    async with visiting(configured(anonymous="none"), bus) as visitor:
        for path in ("/static/../api/v1/session", "/static/%2e%2e/app.py", "/static%2f../api/v1/session"):
            status = await visitor.send_lines(f"GET {path} HTTP/1.1".encode())
            assert status in (403, 404), path


async def test_a_token_with_a_stray_line_ending_is_not_logged(visitor, caplog):
    line = f"Authorization: Bearer {ADMIN}\r".encode()
    assert await visitor.send_lines(b"GET /api/v1/session HTTP/1.1", line) == 400
    assert "not valid HTTP" in caplog.text
    assert ADMIN not in caplog.text


async def test_bytes_that_are_not_text_fail_nothing(bus):
    async with visiting(configured(proxy=PROXY), bus) as visitor:
        latin_1 = b"X-Forwarded-User: us\xe9r"
        assert await visitor.send_lines(b"GET /api/v1/session HTTP/1.1", latin_1) == 200
        for path in (b"/api/v1/%ff", b"/api/v1/\xff", b"/api/v1/\xed\xa0\x80"):
            assert await visitor.send_lines(b"GET %s HTTP/1.1" % path, latin_1) in (400, 404)


async def test_every_answer_has_the_headers(visitor):
    for path in ("/api/v1/session", "/api/v1/nothing", "/nothing"):
        async with visitor.http.get(path) as response:
            policy = response.headers["Content-Security-Policy"].split("; ")
            assert {"default-src 'none'", "script-src 'self'", "frame-ancestors 'none'"} <= set(policy)
            assert response.headers["X-Content-Type-Options"] == "nosniff"
            assert response.headers["Cache-Control"] == "no-store"


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"", 400, "truncated"),
        (b"{'rule': 1}", 400, "JSON is malformed"),
        (b'{"rule": "\xff", "revision": "1"}', 400, "UTF-8"),
        (b'{"rule": "all"}', 400, "missing required field `revision`"),
        (
            b'{"rule": "all", "revision": "1", "evict_bare_pods": true}',
            400,
            "unknown field `evict_bare_pods`",
        ),
        (b'{"rule": "typo", "revision": "1"}', 404, "no rule 'typo'"),
        (b" " * (MAX_BODY_BYTES + 1), 413, "larger than 16 KiB"),
    ],
    ids=range(7),
)
async def test_a_bad_body_is_told_its_cause(visitor, body, status, cause):
    headers = bearer(ADMIN) | {"Content-Type": "application/json"}
    async with visitor.http.post("/api/v1/policies/reset", data=body, headers=headers) as response:
        assert response.status == status
        assert cause in (await response.json())["error"]


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"listen": "0.0.0.0:0", "tokens": {}}, "needs tokens or a proxy"),
        ({"listen": "[::]:0", "tokens": {}}, "needs tokens or a proxy"),
        ({"listen": "0.0.0.0:0", "anonymous": "viewer"}, "anonymous must be none"),
        ({"anonymous": "none", "tokens": {}}, "nobody can get in"),
        ({"listen": "8470"}, "HOST:PORT"),
        ({"hosts": ["https://gpu.example"]}, "must be a name"),
        ({"proxy": {"addresses": ["0.0.0.0/0"]}}, "anybody"),
        ({"listen": "0.0.0.0:0", "proxy": PROXY}, "a proxy needs hosts"),
        ({"proxy": {"addresses": ["proxy"]}}, "no address or range"),
        ({"proxy": PROXY | {"team_group": "staff"}}, "in every team"),
        ({"tokens": {"a": {"token": ADMIN, "role": "owner"}}}, "give the person"),
        ({"url": "https://gpu.example/fallow"}, "served at the root"),
        ({"tokens": {"a": {}}}, "exactly one of"),
        ({"tokens": {"a": {"token": "short-secret"}}}, "at least 24"),
        ({"tokens": {"a": {"token": ADMIN}, "b": {"token": ADMIN}}}, "are the same"),
        ({"tokens": {"a": {"token_file": "missing"}}}, "cannot read the token file"),
    ],
)
def test_an_unsafe_or_senseless_config_is_refused(section, message, bus):
    with pytest.raises(FallowError, match=message) as raised:
        make_app(configured(**section), bus)
    assert ADMIN not in str(raised.value)
    assert "short-secret" not in str(raised.value)


def test_it_is_on_loopback_by_default_and_elsewhere_nobody_is_anonymous():
    default = configured(listen=None, tokens={}).dashboard
    assert (default.address(), default.anonymous_role()) == (("127.0.0.1", 8470), "viewer")
    assert configured(listen="0.0.0.0:0").dashboard.anonymous_role() is None


async def test_a_token_file_as_an_editor_saves_it(bus, tmp_path):
    (tmp_path / "token").write_text(f"\ufeff{ADMIN}\r\n")
    tokens = {"ci": {"role": "admin", "token_file": str(tmp_path / "token")}}
    async with visiting(configured(tokens=tokens), bus) as visitor:
        assert await who(visitor, bearer(ADMIN)) == ("ci", "admin")
