//! A worker whose one connection a balancer has tied to the replica that stops.

use std::time::Duration;

use rabbitgate::pb::*;

use super::{KINDS, with_jobs_in};
use crate::{relayed::endpoint_via, replicas::Haproxy, support::*};

/// The promised two seconds, and three more for a busy machine. The drain time is 25.
const SWITCH_TIME: Duration = secs(5);

/// Sends each connection to the first gateway for as long as that is ready.
fn balancer(port: u16, first: &Gateway, second: &Gateway) -> String {
    format!(
        "listen gateways
            mode tcp
            bind 127.0.0.1:{port}
            option httpchk GET /readyz
            default-server inter 100ms fall 2 rise 1
            server first 127.0.0.1:{} check port {}
            server second 127.0.0.1:{} backup",
        first.port, first.admin_port, second.port
    )
}

#[tokio::test]
async fn a_worker_consumes_from_the_other_replica_and_still_settles_what_it_holds() {
    for kind in KINDS {
        let mut t = with_jobs_in(kind, 2).await;
        let other = Gateway::on(&t.vhost.url()).trusting(&t.gateway.pki).start().await;
        t.gateway.wait_for_health("", true).await;
        let port = free_port();
        let sections = balancer(port, &t.gateway, &other);
        let _haproxy = Haproxy::start(&t.gateway.pki, port, &sections).await;
        let client = Client::new(endpoint_via(port, &t.gateway));
        let request = from_queue_with("jobs", prefetch(1));
        let mut old = client.consume(request.clone()).await;
        let slow = old.next().await;
        assert_eq!(t.gateway.metric("unsettled_deliveries").await, 1.0, "{kind:?}");

        t.gateway.process.signal("TERM");
        old.notice(NoticeKind::Draining).await;
        let mut reopened = None;
        let reopening = eventually("a stream on the other replica", async || {
            reopened = client.try_consume(request.clone()).await.ok();
            reopened.is_some()
        });
        within(SWITCH_TIME, "the worker to reach the other replica", reopening).await;
        let mut new = reopened.unwrap();
        let fresh = new.next().await;

        assert_eq!((body(&slow), body(&fresh)), ("0", "1"), "{kind:?}");
        client.ack([&slow, &fresh]).await.unwrap();
        assert_fails(old.end().await, Reason::ShuttingDown, "");
        assert!(t.gateway.process.exit_status().await.success());
        new.assert_idle(secs(1)).await;
    }
}
