//! The lines of a credentials file.

use rabbitgate::pb::*;

use super::{check, unstarted};
use crate::support::*;

const FROM_FILE: &str = "brokers.default.credentials_file = 'login'";

#[tokio::test]
async fn a_login_that_would_be_misread_is_refused_without_showing_the_password() {
    for (lines, cause) in [
        ("user=alice\npassword=s3cret", "no line `username = ...`"),
        ("username=alice\npass=s3cret", "no line `password = ...`"),
        ("username=\npassword=s3cret", "`username` is empty"),
        ("username=alice\npassword=", "`password` is empty"),
        ("username=alice\npassword=\"\"", "`password` is empty"),
        ("username=alice\npassword = s3cret # rotated", "looks like a comment"),
        ("username=alice\npassword = s3cret ; rotated", "looks like a comment"),
        ("username=alice # ours\npassword=s3cret", "looks like a comment"),
        ("username=alice\npassword=\u{201c}s3cret\u{201d}", "typographic quotes"),
        ("username=alice\npassword=old\npassword=s3cret", "a second time"),
    ] {
        let checked = check(&unstarted(FROM_FILE).file("login", lines), &[]).await;

        checked.assert_refused(&["login", cause]);
        assert!(!checked.said.contains("s3cret"), "{}", checked.said);
    }
}

#[tokio::test]
async fn a_file_with_only_a_password_does_not_log_in_as_guest() {
    let launch = unstarted("brokers.default.hosts = ['127.0.0.1']").without("brokers.default.urls");

    let checked = check(&launch.settings(FROM_FILE).file("login", "password=guest"), &[]).await;

    checked.assert_refused(&["no line `username = ...`"]);
}

#[tokio::test]
async fn a_password_is_used_as_it_was_meant() {
    let vhost = Vhost::new().await;
    vhost.amqp().await.declare("jobs", QueueType::Classic).await;

    for (written, password) in [
        ("\"s3cret\" # rotated", "s3cret"),
        ("'s3cret # kept'", "s3cret # kept"),
        ("s3#cret==", "s3#cret=="),
    ] {
        let user = vhost.user(password, [".*"; 3]).await;
        let login = format!("# Rotated monthly.\nusername = {user}\npassword = {written}\n");

        let launch = Gateway::on(&vhost.url()).settings(FROM_FILE).file("login", login);
        let gateway = launch.start().await;

        // The broker takes this property only from that user.
        let properties = MessageProperties { user_id: Some(user), ..Default::default() };
        let request = with_properties(to_queue("jobs", written), properties);
        gateway.client().publish(request).await.unwrap();
    }
}
