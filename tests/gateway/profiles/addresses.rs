//! URLs and hosts as people write them.

use super::{assert_reaches, broker, connection_of, profile};
use crate::support::*;

#[tokio::test]
async fn hosts_take_their_port_login_and_virtual_host_from_the_profile() {
    let vhost = Vhost::new().await;
    let user = vhost.user("p@ss/word", [".*"; 3]).await;
    let down = Relay::to(vhost.rabbit.port).await;
    down.refuse();
    let settings = format!(
        "[brokers.default]
        hosts = ['127.0.0.1:{}', '127.0.0.1']
        port = {}
        user = '{user}'
        password = 'p@ss/word'
        vhost = '{}'",
        down.port, vhost.rabbit.port, vhost.name
    );

    let launch = Gateway::on(&vhost.url()).without("brokers.default.urls");
    let gateway = launch.settings(&settings).start().await;

    assert_reaches(&gateway.client(), None, &vhost.amqp().await).await;
    assert_eq!(connection_of(&vhost, &user).await["auth_mechanism"], "PLAIN");
}

#[tokio::test]
async fn urls_work_as_people_write_them() {
    let vhost = Vhost::new().await;
    let user = vhost.user("p@ss/w:rd#%", [".*"; 3]).await;
    let (port, name) = (vhost.rabbit.port, &vhost.name);
    let address = format!("amqp://guest:guest@127.0.0.1:{port}");
    let (own, root) = (vhost.amqp().await, Amqp::connect(&format!("{address}/%2f")).await);
    let forms = [
        ("no_path", address.clone(), &root),
        ("trailing_slash", format!("{address}/"), &root),
        ("encoded_root", format!("{address}/%2F"), &root),
        ("slash_after_vhost", format!("{address}/{name}/"), &own),
        ("no_port", format!("amqp://guest:guest@127.0.0.1/{name}"), &own),
        // The broker listens on IPv4, and a test machine need not have ::1.
        ("ipv6", format!("amqp://guest:guest@[::ffff:127.0.0.1]:{port}/{name}"), &own),
        ("encoded_password", vhost.url_as(&user, "p%40ss%2Fw%3Ard%23%25"), &own),
    ];

    let profiles: String = forms.iter().map(|(name, url, _)| profile(name, url)).collect();
    let launch = Gateway::on(&vhost.url()).settings(&profiles);
    let gateway = launch.settings(&format!("brokers.no_port.port = {port}")).start().await;

    let client = gateway.client();
    for (name, _, amqp) in forms {
        assert_reaches(&client, broker(name, None), amqp).await;
    }
}

#[tokio::test]
async fn an_ambiguous_url_is_refused_with_its_cause_and_without_its_password() {
    let port = Rabbit::shared().port;
    for (password, advice) in [("se/marker", "%2F"), ("se@marker", "%40"), ("marker%", "%25")] {
        let said = Gateway::on(&format!("amqp://user:{password}@127.0.0.1:{port}")).refusal().await;

        assert!(said.contains("brokers.default") && said.contains(advice), "{said}");
        assert!(!said.contains("marker"), "{said}");
    }
}
