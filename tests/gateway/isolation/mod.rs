//! No caller, and no message from another AMQP client, can hurt anybody else.

mod foreign;
mod frozen;
mod mistakes;
mod oversized;
mod raw_amqp;
mod streams;
