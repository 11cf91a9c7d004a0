package view

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
)

func TestARegistryThatDoesNotAnswerIsToldFromAMissingImage(t *testing.T) {
	const resolve = `failed to pull and unpack image "registry.example.com/agent:2": failed to resolve reference "registry.example.com/agent:2": `
	for _, c := range []struct {
		reason, message string
		want            PullFailure
	}{
		{"ErrImagePull", "rpc error: code = NotFound desc = " + resolve + "registry.example.com/agent:2: not found", PullDenied},
		{"ErrImagePull", resolve + "unexpected status from HEAD request: 401 Unauthorized", PullDenied},
		{"ErrImagePull", resolve + `failed to do request: Head "https://registry.example.com/v2/": dial tcp 192.0.2.1:443: i/o timeout`, PullUnreachable},
		{"ErrImagePull", resolve + "unexpected status from HEAD request: 503 Service Unavailable", PullUnreachable},
		{"ErrImagePull", "toomanyrequests: You have reached your pull rate limit", PullUnreachable},
		{"ImagePullBackOff", `Back-off pulling image "agent:2": ErrImagePull: net/http: TLS handshake timeout`, PullUnreachable},
		{"ImagePullBackOff", `Back-off pulling image "agent:2"`, PullUnknown},
		{"CreateContainerError", "context deadline exceeded", PullUnknown},
	} {
		waiting := corev1.ContainerState{Waiting: &corev1.ContainerStateWaiting{Reason: c.reason, Message: c.message}}
		if got := OfPod(&corev1.Pod{Status: corev1.PodStatus{InitContainerStatuses: []corev1.ContainerStatus{{State: waiting}}}}).Pull; got != c.want {
			t.Errorf("%s: %s: got %d, want %d", c.reason, c.message, got, c.want)
		}
	}
}

// The annotation is stored, so this text must always open.
func TestAnOriginOpensWhole(t *testing.T) {
	o := parseOrigin(`{"why":"Restore","attempt":"2026-12-01T10:02:00Z","replaced":"1111111111","kept":true,"was":"Ready","drivers":["csi.example.com"],` +
		`"restores":2,"at":"2026-12-01T10:12:00Z","cause":"PodFailed","message":"a\nb","controls":3}`)
	if o == nil || !o.Experiment() || o.At.Sub(o.Attempt).Minutes() != 10 || o.Replaced != "1111111111" || !o.Kept || o.Was != WasReady ||
		len(o.Drivers) != 1 || o.Restores != 2 || o.Message != "a b" || o.Controls != 3 {
		t.Errorf("got %+v", o)
	}
	if o := parseOrigin("{"); o != nil {
		t.Errorf("a damaged annotation gives %+v", o)
	}
}
