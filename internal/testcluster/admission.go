package testcluster

import (
	"encoding/json"
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"sync/atomic"

	admissionv1 "k8s.io/api/admission/v1"
	registrationv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apiserver/pkg/quota/v1/generic"
	"k8s.io/client-go/informers"
	"k8s.io/kubernetes/pkg/controller"
	"k8s.io/kubernetes/pkg/controller/resourcequota"
	quotainstall "k8s.io/kubernetes/pkg/quota/v1/install"
)

// Webhook has a validating webhook on loopback judge each new pod. It returns once the apiserver calls it.
func (c *Cluster) Webhook(refuses func(*corev1.Pod) bool) {
	c.T.Helper()
	var called atomic.Bool
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var review admissionv1.AdmissionReview
		var pod corev1.Pod
		if json.NewDecoder(r.Body).Decode(&review) != nil || json.Unmarshal(review.Request.Object.Raw, &pod) != nil {
			http.Error(w, "this is no review of a pod", http.StatusBadRequest)
			return
		}
		called.Store(true)
		review.Response = &admissionv1.AdmissionResponse{UID: review.Request.UID, Allowed: !refuses(&pod), Result: &metav1.Status{Message: "the webhook says no"}}
		_ = json.NewEncoder(w).Encode(review) // the apiserver reports a reply that is cut short
	}))
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.StartTLS()
	c.T.Cleanup(server.Close)

	c.Must(Err(c.Client.AdmissionregistrationV1().ValidatingWebhookConfigurations().Create(c.Context, &registrationv1.ValidatingWebhookConfiguration{
		ObjectMeta: metav1.ObjectMeta{Name: "test"},
		Webhooks: []registrationv1.ValidatingWebhook{{
			Name: "pods.example.com", AdmissionReviewVersions: []string{"v1"}, SideEffects: new(registrationv1.SideEffectClassNone),
			ClientConfig: registrationv1.WebhookClientConfig{
				URL: &server.URL, CABundle: pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}),
			},
			Rules: []registrationv1.RuleWithOperations{{
				Operations: []registrationv1.OperationType{registrationv1.Create},
				Rule:       registrationv1.Rule{APIGroups: []string{""}, APIVersions: []string{"v1"}, Resources: []string{"pods"}},
			}},
		}},
	}, metav1.CreateOptions{})))
	probe := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "probe"}, Spec: DaemonSet("probe", "probe").Spec.Template.Spec}
	c.Eventually(func() error {
		_, err := c.Client.CoreV1().Pods(Namespace).Create(c.Context, probe, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
		return Want(called.Load(), "the webhook has not been called: %v", err)
	})
}

// BreakDaemonSetWebhook has every write of a DaemonSet fail, as its webhook does not answer.
func (c *Cluster) BreakDaemonSetWebhook() {
	c.T.Helper()
	server := httptest.NewServer(http.NotFoundHandler())
	c.T.Cleanup(server.Close)
	c.Apply("test", fmt.Appendf(nil, `
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: down}
webhooks:
  - name: daemonsets.example.com
    admissionReviewVersions: [v1]
    sideEffects: None
    clientConfig: {url: "https://%s"}
    rules: [{apiGroups: [apps], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [daemonsets]}]
`, server.Listener.Addr()))
	c.Eventually(func() error {
		_, err := c.Client.AppsV1().DaemonSets(Namespace).Create(c.Context, DaemonSet("probe", "probe"), metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
		return Want(err != nil, "the webhook is not called yet")
	})
}

// SetQuota limits what the namespace's pods may request, and returns once that is in force.
// The first call starts Kubernetes' quota controller.
func (c *Cluster) SetQuota(hard corev1.ResourceList) {
	c.T.Helper()
	quotas := c.Client.CoreV1().ResourceQuotas(Namespace)
	quota := &corev1.ResourceQuota{ObjectMeta: metav1.ObjectMeta{Name: "daemons"}, Spec: corev1.ResourceQuotaSpec{Hard: hard}}
	if c.hasQuota {
		c.Must(Err(quotas.Update(c.Context, quota, metav1.UpdateOptions{})))
	} else {
		c.hasQuota = true
		c.startQuotaController()
		c.Must(Err(quotas.Create(c.Context, quota, metav1.CreateOptions{})))
	}
	c.Eventually(func() error {
		stored, err := quotas.Get(c.Context, quota.Name, metav1.GetOptions{})
		c.Must(err)
		return Want(len(stored.Status.Used) == len(hard) && stored.Status.Hard.Cpu().Equal(*hard.Cpu()), "the quota's status is %v", stored.Status)
	})
}

func (c *Cluster) startQuotaController() {
	client := c.ClientAs("quota-controller")
	factory := informers.NewSharedInformerFactory(client, 0)
	configuration, err := quotainstall.NewQuotaConfigurationForControllers(generic.ListerFuncForResourceFunc(factory.ForResource), factory)
	c.Must(err)
	onlyPods := func() ([]*metav1.APIResourceList, error) {
		return []*metav1.APIResourceList{{GroupVersion: "v1", APIResources: []metav1.APIResource{
			{Name: "pods", Namespaced: true, Kind: "Pod", Verbs: []string{"create", "list", "watch", "delete"}},
		}}}, nil
	}
	started := make(chan struct{})
	quotas, err := resourcequota.NewController(c.Context, &resourcequota.ControllerOptions{
		QuotaClient: client.CoreV1(), ResourceQuotaInformer: factory.Core().V1().ResourceQuotas(), InformerFactory: factory, InformersStarted: started,
		ResyncPeriod: controller.NoResyncPeriodFunc, ReplenishmentResyncPeriod: controller.NoResyncPeriodFunc, DiscoveryFunc: onlyPods,
		IgnoredResourcesFunc: configuration.IgnoredResources, Registry: generic.NewRegistry(configuration.Evaluators()), UpdateFilter: quotainstall.DefaultUpdateFilter(),
	})
	c.Must(err)
	factory.Start(c.Context.Done())
	close(started)
	c.running.Go(func() { quotas.Run(c.Context, 2) })
}
