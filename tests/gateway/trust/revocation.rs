//! Which revocation lists apply to a certificate.

use std::time::SystemTime;

use super::{
    Authority, Leaf, accepting, admits, assert_refused,
    authority::{DAY, WEEK, timestamp},
    with_lists,
};
use crate::support::*;

#[tokio::test]
async fn the_newest_list_of_an_issuer_revokes_wherever_it_is_in_the_file() {
    let (vhost, ca) = (Vhost::new().await, Authority::named("ca"));
    let (revoked, good) = (ca.client(), ca.client());
    let older = ca.crl_from(SystemTime::now() - 3 * DAY, &[]);
    let newer = ca.crl(&[revoked.serial]);

    for lists in [format!("{older}{newer}"), format!("{newer}{older}")] {
        let gateway = with_lists(accepting(&vhost, &[&ca]), &lists).start().await;

        assert_refused(&gateway, &revoked, "is revoked").await;
        assert!(admits(&gateway, &good).await);
    }
}

#[tokio::test]
async fn a_list_applies_only_to_the_key_that_signed_it() {
    let (vhost, old, new) = (Vhost::new().await, Authority::named("ca"), Authority::named("ca"));
    let clients = [old.client(), old.client(), new.client(), new.client()];
    // Each list names a serial that the other key has issued too.
    let (by_old, by_new) = (old.crl(&[clients[0].serial]), new.crl(&[clients[3].serial]));
    let cases = [
        (by_old.clone(), [false, true, true, true]),
        (by_new.clone(), [true, true, true, false]),
        (format!("{by_old}{by_new}"), [false, true, true, false]),
        (format!("{by_new}{by_old}"), [false, true, true, false]),
    ];

    for (lists, expected) in cases {
        let gateway = with_lists(accepting(&vhost, &[&old, &new]), &lists).start().await;

        let mut admitted = Vec::new();
        for client in &clients {
            admitted.push(admits(&gateway, client).await);
        }
        assert_eq!(admitted, expected);
    }
}

#[tokio::test]
async fn an_overdue_list_still_revokes_and_is_reported() {
    let (vhost, ca) = (Vhost::new().await, Authority::named("lazy"));
    let (revoked, issued) = (ca.client(), SystemTime::now() - 2 * WEEK);
    let list = ca.crl_from(issued, &[revoked.serial]);

    let gateway = with_lists(accepting(&vhost, &[&ca]), &list).start().await;

    assert_refused(&gateway, &revoked, "is revoked").await;
    assert!(admits(&gateway, &ca.client()).await);
    let warning = gateway.wait_for_log("past its nextUpdate").await;
    assert_eq!(warning["level"], "WARN");
    assert_eq!(warning["issuer"], "CN=lazy");
    let due = "crl_next_update_timestamp_seconds";
    assert_eq!(gateway.metric(due).await, timestamp(issued + WEEK) as f64);

    let now = SystemTime::now();
    gateway.write("crl.pem", format!("{list}{}", ca.crl_from(now, &[revoked.serial])));
    gateway.wait_for_metric(due, timestamp(now + WEEK) as f64).await;
}

#[tokio::test]
async fn revoking_an_intermediate_refuses_its_clients() {
    let (vhost, root) = (Vhost::new().await, Authority::named("root"));
    let (intermediate, serial) = root.intermediate("intermediate");
    let leaf = intermediate.client();
    let with_chain = Leaf { pem: [leaf.pem, intermediate.pem()].concat(), ..leaf };
    let cases = [(vec![&root], with_chain), (vec![&root, &intermediate], intermediate.client())];

    for (authorities, client) in cases {
        let before = with_lists(accepting(&vhost, &authorities), &root.crl(&[])).start().await;
        let after = with_lists(accepting(&vhost, &authorities), &root.crl(&[serial])).start().await;

        assert!(admits(&before, &client).await);
        assert_refused(&after, &client, "is revoked").await;
    }
}
