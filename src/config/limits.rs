//! `[limits]`, and how the byte limits follow from `limits.memory`.

use std::{fs, path::Path, time::Duration};

use serde::{Deserialize, Serialize};

use super::values::{ByteSize, duration};
use crate::model::fields::FieldLimits;

const MIB: usize = 1 << 20;
const USUAL_MEMORY: usize = 1024 * MIB;
pub(super) const LEAST_MEMORY: usize = 64 * MIB;
/// Memory is divided in this many parts. The budgets take 56, counting twice what lapin copies, and
/// the rest is for the program itself and its broker connections.
const PARTS: usize = 64;

#[derive(Debug, Clone, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// The most resident memory. The other byte limits follow from it, unless they are set.
    pub memory: ByteSize,
    /// One body.
    pub message_bytes: ByteSize,
    /// The headers of one message, or the arguments of one call, as AMQP encodes them.
    pub header_bytes: ByteSize,
    /// Nesting of tables and arrays; at most 16.
    pub header_depth: usize,
    /// Messages in one batch or stream request.
    pub batch_messages: usize,
    /// One gRPC request, once inflated.
    pub request_bytes: ByteSize,
    /// What a client may send on one call before the gateway has read it.
    pub stream_window_bytes: ByteSize,
    /// Publishes accepted and not yet confirmed or stored.
    pub in_flight_bytes: ByteSize,
    pub in_flight_bytes_per_identity: ByteSize,
    /// Messages a second. Unset is unlimited.
    pub publish_rate_per_identity: Option<u32>,
    pub connections: usize,
    pub connections_per_identity: usize,
    /// TLS handshakes under way.
    pub handshakes: usize,
    #[serde(with = "duration")]
    pub handshake_timeout: Duration,
    /// Concurrent calls on one connection.
    pub calls_per_connection: u32,
    /// Sources being consumed, Pulls with unsettled deliveries included.
    pub consumers_per_identity: usize,
    pub default_prefetch: u16,
    /// Unsettled deliveries kept in memory; the rest wait in a temporary file.
    pub prefetch_bytes: ByteSize,
    pub prefetch_bytes_per_identity: ByteSize,
    pub prefetch_bytes_per_source: ByteSize,
    /// Those temporary files. A source that would pass it ends with LIMIT_REACHED.
    pub spill_bytes: ByteSize,
    pub spill_bytes_per_identity: ByteSize,
    /// The temporary queue of an exchange source.
    pub temporary_queue_messages: u32,
    pub temporary_queue_bytes: ByteSize,
    #[serde(with = "duration")]
    pub temporary_queue_expiry: Duration,
    /// BUFFERED messages.
    pub buffer_bytes: ByteSize,
    pub buffer_bytes_per_identity: ByteSize,
    /// STORED messages, parked ones included.
    pub outbox_bytes: ByteSize,
    pub outbox_bytes_per_identity: ByteSize,
    /// Idempotency keys remembered for each identity.
    pub idempotency_keys: usize,
}

impl Default for Limits {
    fn default() -> Self {
        let mut limits = Self {
            // The rest of the container's limit is for the kernel's socket buffers.
            memory: ByteSize(
                container_memory()
                    .map_or(USUAL_MEMORY, |limit| (limit / 10 * 9 / MIB * MIB).max(LEAST_MEMORY)),
            ),
            message_bytes: ByteSize(0),
            header_bytes: ByteSize(64 << 10),
            header_depth: 16,
            batch_messages: 10_000,
            request_bytes: ByteSize(0),
            stream_window_bytes: ByteSize(128 << 10),
            in_flight_bytes: ByteSize(0),
            in_flight_bytes_per_identity: ByteSize(0),
            publish_rate_per_identity: None,
            connections: 4096,
            connections_per_identity: 2048,
            handshakes: 1024,
            handshake_timeout: Duration::from_secs(10),
            calls_per_connection: 2048,
            consumers_per_identity: 4096,
            default_prefetch: 32,
            prefetch_bytes: ByteSize(0),
            prefetch_bytes_per_identity: ByteSize(0),
            prefetch_bytes_per_source: ByteSize(0),
            spill_bytes: ByteSize(8192 * MIB),
            spill_bytes_per_identity: ByteSize(2048 * MIB),
            temporary_queue_messages: 100_000,
            temporary_queue_bytes: ByteSize(256 * MIB),
            temporary_queue_expiry: Duration::from_secs(300),
            buffer_bytes: ByteSize(0),
            buffer_bytes_per_identity: ByteSize(0),
            outbox_bytes: ByteSize(4096 * MIB),
            outbox_bytes_per_identity: ByteSize(1024 * MIB),
            idempotency_keys: 100_000,
        };
        limits.derive_from_memory(|_| false);
        limits
    }
}

impl Limits {
    pub fn fields(&self) -> FieldLimits {
        FieldLimits { bytes: self.header_bytes.0, depth: self.header_depth }
    }

    /// That many 64ths of the memory.
    pub fn parts(&self, count: usize) -> usize {
        self.memory.0 / PARTS * count
    }

    /// The same for one identity's share, which gains nothing from growing past the usual size.
    pub fn parts_for_one(&self, count: usize) -> usize {
        self.memory.0.min(USUAL_MEMORY) / PARTS * count
    }

    /// A warning, if the limits that are set add up to more than `memory` has for them.
    pub(super) fn overdraft(&self) -> Option<String> {
        let budgets = [self.in_flight_bytes, self.buffer_bytes, self.prefetch_bytes];
        let total = budgets.iter().fold(0usize, |total, bytes| total.saturating_add(bytes.0));
        (total > self.parts(PARTS / 2)).then(|| {
            format!(
                "limits.in_flight_bytes, buffer_bytes and prefetch_bytes add up to {} MiB, so resident \
                 memory can pass limits.memory ({} MiB); raise that, or leave them unset",
                total / MIB,
                self.memory.0 / MIB
            )
        })
    }

    pub(super) fn derive_from_memory(&mut self, is_set: impl Fn(&str) -> bool) {
        let sizes = self.clone();
        let derive = |name: &str, limit: &mut ByteSize, bytes: usize| {
            limit.0 = if is_set(name) { limit.0 } else { bytes };
            limit.0
        };
        let message =
            derive("message_bytes", &mut self.message_bytes, sizes.parts(4).min(16 * MIB));
        let request = sizes.parts(8).min(32 * MIB).max(message + MIB);
        derive("request_bytes", &mut self.request_bytes, request);
        derive(
            "prefetch_bytes_per_source",
            &mut self.prefetch_bytes_per_source,
            sizes.parts_for_one(2),
        );

        for (name, whole, whole_parts, share, share_parts) in [
            (
                "in_flight_bytes",
                &mut self.in_flight_bytes,
                5,
                &mut self.in_flight_bytes_per_identity,
                2,
            ),
            ("buffer_bytes", &mut self.buffer_bytes, 5, &mut self.buffer_bytes_per_identity, 4),
            (
                "prefetch_bytes",
                &mut self.prefetch_bytes,
                6,
                &mut self.prefetch_bytes_per_identity,
                4,
            ),
        ] {
            let share =
                derive(&format!("{name}_per_identity"), share, sizes.parts_for_one(share_parts));
            // One identity can take four fifths of a whole, so a share that is set needs this much.
            derive(name, whole, sizes.parts(whole_parts).max(share + share / 4));
        }
    }
}

/// The lowest memory limit of this process's control group and those above it, version 2 or 1.
fn container_memory() -> Option<usize> {
    let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
    lowest_limit(Path::new("/sys/fs/cgroup"), &groups)
}

fn lowest_limit(root: &Path, groups: &str) -> Option<usize> {
    let files =
        groups.lines().filter_map(|line| match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => Some((root.to_owned(), group, "memory.max")),
            [_, "memory", group] => Some((root.join("memory"), group, "memory.limit_in_bytes")),
            _ => None,
        });
    let limits = files.flat_map(|(mount, group, file)| {
        Path::new(group.trim_start_matches('/')).ancestors().filter_map(move |group| {
            fs::read_to_string(mount.join(group).join(file)).ok()?.trim().parse::<usize>().ok()
        })
    });
    // Version 1 writes "no limit" as a number near 2^63.
    limits.filter(|limit| *limit < 1 << 60).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_limits_that_outgrow_the_memory_are_warned_of() {
        let derived = Limits::default();
        assert_eq!(derived.overdraft(), None);
        let raised = Limits { buffer_bytes: derived.memory, ..derived };
        assert!(raised.overdraft().unwrap().contains("can pass limits.memory"));
    }

    #[test]
    fn the_container_limit_is_the_lowest_on_the_way_to_the_root() {
        let root = tempfile::tempdir().unwrap();
        for (file, limit) in [
            ("pod/memory.max", "2147483648\n"),
            ("pod/gateway/memory.max", "max\n"),
            ("memory/memory.limit_in_bytes", "9223372036854771712\n"),
        ] {
            let path = root.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, limit).unwrap();
        }
        assert_eq!(lowest_limit(root.path(), "0::/pod/gateway"), Some(2 << 30));
        assert_eq!(lowest_limit(root.path(), "4:memory:/\n0::/"), None);
    }
}
