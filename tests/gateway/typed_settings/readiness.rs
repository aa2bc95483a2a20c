//! Readiness with an outbox, when the broker refuses the login.

use crate::{outbox::OUTBOX, support::*};

const EAGER: &str = "brokers.default.reconnect_interval = '100ms'";

#[tokio::test]
async fn it_is_not_ready_while_every_login_has_been_refused() {
    let vhost = Vhost::new().await;
    let user = vhost.user("old", [".*"; 3]).await;
    let launch = Gateway::on(&vhost.url_as(&user, "new")).settings(OUTBOX).settings(EAGER);
    let gateway = launch.start_unready().await;

    assert_eq!(gateway.http("/readyz").await.0, 503);
    gateway.wait_for_log("ACCESS_REFUSED").await;
    assert_eq!(gateway.http("/readyz").await.0, 503);
    assert!(!gateway.admin().serving("").await.unwrap());

    vhost.rabbit.set_user(&user, "new").await;
    gateway.wait_for_health("", true).await;
}

#[tokio::test]
async fn it_stays_ready_when_a_login_that_has_worked_is_refused() {
    let vhost = Vhost::new().await;
    let user = vhost.user("old", [".*"; 3]).await;
    let relay = Relay::to(vhost.rabbit.port).await;
    let url = vhost.url_via(relay.port).replace("guest:guest", &format!("{user}:old"));
    let gateway = Gateway::on(&url).settings(OUTBOX).settings(EAGER).start().await;

    vhost.rabbit.set_user(&user, "new").await;
    relay.cut();

    gateway.wait_for_log("ACCESS_REFUSED").await;
    gateway.wait_for_health("broker", false).await;
    assert_eq!(gateway.http("/readyz").await.0, 200);
}
