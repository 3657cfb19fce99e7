//! Topic settings, broker settings and quotas that a job has to adapt to or report.

mod check_agreement;
mod coordinators;
mod quota;
mod restrictive_broker;
mod state_records;
mod topic_settings;

use crate::support::{Deployment, Redis, Table};

const STRINGS: &[Table] = &[Table::Strings];

fn start_redis_with_strings(key_count: u64) -> Redis {
    let redis = Redis::start();
    redis.populate_table(Table::Strings, key_count);
    redis
}
