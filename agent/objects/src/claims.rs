//! The parts of a ResourceClaim that every agent with a NIC keeps an eye on.

use serde::{Deserialize, Serialize};

use crate::List;

parts! {
    struct ClaimSpec {
        devices: DeviceRequests,
    }
    struct DeviceRequests {
        requests: List<DeviceRequest>,
    }
    struct DeviceRequest {
        name: String,
        exactly: ClassRequest,
        first_available: List<ClassRequest>,
    }
    struct ClassRequest {
        name: String,
        device_class_name: String,
    }

    struct ClaimStatus {
        allocation: Allocation,
        reserved_for: List<Consumer>,
        devices: List<DeviceStatus>,
    }
    struct Allocation {
        devices: AllocatedDevices,
    }
    struct AllocatedDevices {
        results: List<AllocatedDevice>,
    }
    struct AllocatedDevice {
        request: String,
        driver: String,
        pool: String,
        device: String,
        #[serde(rename = "shareID")] share_id: Option<String>,
        admin_access: Option<bool>,
    }
    struct Consumer {
        resource: String,
        name: String,
        uid: String,
    }
    struct DeviceStatus {
        driver: String,
        pool: String,
        device: String,
        #[serde(rename = "shareID")] share_id: Option<String>,
        conditions: List<DeviceCondition>,
        data: serde_json::Value,
        network_data: NetworkData,
    }
    struct DeviceCondition {
        reason: String,
    }
    struct NetworkData {
        ips: List<String>,
    }
}

/// Our `data` in a device's status. A claim can be reserved for several pods, or for their group.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DeviceHolder {
    pub pod: String,
    pub pod_uid: String,
}
