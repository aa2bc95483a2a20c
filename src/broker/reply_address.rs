//! Whether anyone is at a direct reply-to address.
//!
//! A publish cannot tell, as `mandatory` means nothing there. Worse, RabbitMQ 3.10 drops the
//! connection over an address that it cannot decode, so a topology connection meets it first.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Link, shares::Turns};
use crate::{
    model::{Failure, Quoted, Result, Window},
    pb::Reason,
};

const MEMORY: Duration = Duration::from_secs(1);
const REMEMBERED: usize = 4096;

#[derive(Default)]
pub(super) struct ReplyAddresses {
    known: Mutex<Window<String, (Instant, bool)>>,
    /// Few, so that invented addresses cannot crowd out topology calls.
    turns: Turns<2>,
}

impl Link {
    /// UNROUTABLE if nobody was there within the last second.
    pub async fn check_reply_address(
        self: &Arc<Self>,
        address: &String,
        asker: &str,
    ) -> Result<()> {
        let ReplyAddresses { known, turns } = &self.reply_addresses;
        let recent = || known.lock().get(address).copied().filter(|(at, _)| at.elapsed() < MEMORY);
        let ask = async {
            if let Some((_, exists)) = recent() {
                return Ok(exists);
            }
            let exists = match self.get_queue(address).await {
                Ok(_) => true,
                Err(failure)
                    if failure.reason == Reason::NotFound
                        || failure.message.contains("INTERNAL_ERROR") =>
                {
                    false
                }
                Err(failure) => return Err(Failure::unavailable(failure.message)),
            };
            known.lock().insert(address.clone(), (Instant::now(), exists), REMEMBERED);
            Ok(exists)
        };
        let exists = match recent() {
            Some((_, exists)) => exists,
            None => turns.run(asker, ask).await?,
        };
        let nobody =
            || format!("nobody is at the reply address {}; its caller has gone", Quoted(address));
        if exists { Ok(()) } else { Err(Failure::new(Reason::Unroutable, nobody())) }
    }
}
