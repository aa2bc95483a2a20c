//! Answering by the caller's deadline when the broker has not.

use tokio::time::timeout_at;

use crate::{
    broker::Vhost,
    call::Call,
    model::{Failure, Result},
};

pub async fn ask<T>(
    call: &Call,
    vhost: &Vhost,
    question: impl Future<Output = Result<T>>,
) -> Result<T> {
    let Some(answer_by) = call.answer_by else { return question.await };
    let before = vhost.connector.state();
    timeout_at(answer_by, question).await.unwrap_or_else(|_| {
        let after = vhost.connector.state();
        Err(match after.ended == before.ended && !after.connected() {
            true => vhost.connector.unreachable(),
            false => Failure::unknown("the broker had not answered by the call's deadline"),
        })
    })
}
