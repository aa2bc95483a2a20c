//! Who may connect, and what they may do.

mod broker_permissions;
mod certificates;
mod rules;
