//! Whether anyone is at a direct reply-to address.
//!
//! A publish cannot tell, as `mandatory` means nothing there. Worse, RabbitMQ 3.10 drops the
//! connection over an address that it cannot decode, so a topology connection meets it first.

use std::time::Duration;

use hashlink::LruCache;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Declarer;
use crate::{
    model::{Failure, Fault, Quoted, Result},
    pb::Reason,
};

const MEMORY: Duration = Duration::from_secs(1);
const REMEMBERED: usize = 4096;

pub struct ReplyAddresses(Mutex<LruCache<String, Sighting>>);

#[derive(Clone, Copy)]
struct Sighting {
    at: Instant,
    exists: bool,
}

impl Default for ReplyAddresses {
    fn default() -> Self {
        Self(LruCache::new(REMEMBERED).into())
    }
}

impl ReplyAddresses {
    /// UNROUTABLE if nobody was there within the last second.
    pub async fn check(&self, address: &str, asker: &Declarer) -> Result<()> {
        let recent = self.0.lock().get(address).copied().filter(|seen| seen.at.elapsed() < MEMORY);
        let exists = match recent {
            Some(seen) => seen.exists,
            None => {
                let exists = match asker.get_queue(address).await {
                    Ok(_) => true,
                    Err(
                        Failure { reason: Reason::NotFound, .. }
                        | Failure { fault: Some(Fault::Crashed), .. },
                    ) => false,
                    Err(failure) => return Err(Failure::unavailable(failure.message)),
                };
                self.0.lock().insert(address.into(), Sighting { at: Instant::now(), exists });
                exists
            }
        };
        let nobody =
            || format!("nobody is at the reply address {}; its caller has gone", Quoted(address));
        if exists { Ok(()) } else { Err(Failure::new(Reason::Unroutable, nobody())) }
    }
}
