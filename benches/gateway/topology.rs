//! Topology calls, one at a time. Each turn of a loop counts as a message.

use rabbitgate::pb::DeleteQueueRequest;

use crate::{
    messages::Messages,
    meter::Sample,
    rig::{HUB, Rig},
    support::queue_binding,
    workload::Side,
};

pub async fn get_queue(rig: &Rig, side: Side, messages: &Messages) -> Sample {
    messages.send(&rig.admin.channel, 0).await;
    let queue = messages.queue();
    let start = rig.meter.start();
    for _ in 0..messages.count {
        let ready = match side {
            Side::Gateway => rig.grpc[0].get_queue(queue).await.unwrap().ready_messages as usize,
            Side::Direct => rig.direct_connections[0].ready(queue).await,
        };
        assert_eq!(ready, 1);
    }
    rig.meter.since(start)
}

pub async fn declare_bind_delete(rig: &Rig, side: Side, messages: &Messages) -> Sample {
    let (client, amqp) = (&rig.grpc[0], &rig.direct_connections[0]);
    let start = rig.meter.start();
    for number in 0..messages.count {
        let name = format!("{}.{number}", messages.queue());
        if side == Side::Gateway {
            client.declare(&name, rig.workload.queue_type).await;
            client.bind(queue_binding(HUB, "key", &name)).await.unwrap();
            let request = DeleteQueueRequest { name, force: true, broker: None };
            client.topology().delete_queue(request).await.unwrap();
        } else {
            amqp.declare(&name, rig.workload.queue_type).await;
            amqp.bind(HUB, "key", &name).await;
            amqp.delete(&name).await;
        }
    }
    rig.meter.since(start)
}
