//! Globs over names.

use globset::{GlobBuilder, GlobSet, GlobSetBuilder};

use super::{Failure, Result};

/// Matches a name that any of its globs does. `*` also matches `.` and `/`.
#[derive(Debug, Clone)]
pub struct Patterns(GlobSet);

impl Patterns {
    pub fn new(globs: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        let invalid = |error: globset::Error| Failure::invalid(error.to_string());
        let mut set = GlobSetBuilder::new();
        for glob in globs {
            set.add(
                GlobBuilder::new(glob.as_ref()).backslash_escape(true).build().map_err(invalid)?,
            );
        }
        set.build().map(Self).map_err(invalid)
    }

    pub fn matches(&self, name: &str) -> bool {
        self.0.is_match(name)
    }
}
