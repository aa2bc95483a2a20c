//! A client that minds its own business, and must not notice what the others do.

use rabbitgate::pb::QueueType;

use super::Traffic;
use crate::support::Gateway;

/// Publishes and consumes as `spiffe://test/bystander`, on one connection and a queue of its own.
#[must_use = "it asserts nothing until assert_undisturbed"]
pub struct Bystander(Traffic);

impl Bystander {
    pub async fn of(gateway: &Gateway) -> Self {
        let client = gateway.client_as("bystander");
        client.declare("bystander", QueueType::Classic).await;
        Self(Traffic::light(&client, "bystander", 1).await)
    }

    /// It still works, and has seen no error, interruption or redelivery.
    pub async fn assert_undisturbed(mut self) {
        self.0.progress().await;
        let tally = self.0.reconcile().await;
        let incidents = self.0.ledger.incidents();
        assert!(incidents.is_empty(), "the bystander saw {incidents:?}");
        assert_eq!(tally.duplicated, 0, "{tally:?}");
    }
}
