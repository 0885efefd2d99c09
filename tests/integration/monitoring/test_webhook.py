import asyncio

from freewheel.monitoring.webhook import Webhook

from support.servers import serving


def test_a_failing_webhook_is_reported_once_without_its_secret_and_text_stays_text():
    async def main():
        async with Webhook(f"{server.url}/secret", "run", failures.append) as webhook:
            webhook.send({"kind": "alert", "step": 1, "message": "<!channel>"})
            webhook.send({"kind": "workers", "step": 1, "message": "not worth sending"})

    failures = []
    with serving(lambda body: (500, {}, {})) as server:
        asyncio.run(main())
    assert failures == ["The webhook at 127.0.0.1 answered HTTP 500. The run goes on."]
    assert [request["body"]["text"] for request in server.requests] == ["run, step 1: &lt;!channel&gt;"] * 3
