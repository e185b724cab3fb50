#[derive(Clone)]
pub struct Client {
    pub client: kube::Client,
    pub node_name: String,
}
