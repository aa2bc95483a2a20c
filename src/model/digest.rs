//! A short, collision-resistant stand-in for some bytes.

use aws_lc_rs::digest::{Context, SHA256};

pub type Digest = [u8; 16];

/// Each part is preceded by its length, so no two lists give the same bytes.
pub fn digest(parts: &[&[u8]]) -> Digest {
    let mut context = Context::new(&SHA256);
    for part in parts {
        context.update(&(part.len() as u64).to_be_bytes());
        context.update(part);
    }
    let hash = context.finish();
    std::array::from_fn(|at| hash.as_ref()[at])
}
