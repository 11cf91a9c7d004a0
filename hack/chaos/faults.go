package main

import (
	"math/rand/v2"
	"net/http"
	"strings"
	"syscall"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	tc "github.com/dsreadinesscontroller/ds-readiness-controller/internal/testcluster"
)

type fault struct {
	name    string
	inflict func(*chaos)
}

var processFaults = []fault{
	{"the leader is killed", func(c *chaos) { c.leader(nil).Crash() }},
	{"the leader is frozen past its Lease", (*chaos).freeze},
	{"the apiserver restarts", (*chaos).restartAPIServer},
	{"the state is lost with the leader", func(c *chaos) {
		c.leader(nil).Crash()
		c.deleteState()
	}},
}

var requestFaults = []fault{
	{"watches are cut", func(c *chaos) { c.repeat(c.proxy.CutWatches) }},
	{"watches expire", func(c *chaos) { c.proxy.ExpireWatches() }},
	{"a third of requests get 429", func(c *chaos) { c.spoil(tc.Throttle) }},
	{"a third of requests get 500", func(c *chaos) { c.spoil(tc.FailEarly) }},
	{"replies are lost after the write took effect", func(c *chaos) { c.spoil(tc.LoseReply, tc.FailLate) }},
	{"the state is deleted", (*chaos).deleteState},
	{"the state is damaged", func(c *chaos) {
		c.PutConfigMap(&corev1.ConfigMap{
			ObjectMeta: metav1.ObjectMeta{Name: names.State(names.Program)},
			Data:       map[string]string{"format": "1"}, BinaryData: map[string][]byte{"state.json.gz": []byte("damaged")},
		})
	}},
}

func (c *chaos) repeat(act func()) {
	for range 3 {
		act()
		time.Sleep(time.Second)
	}
}

func (c *chaos) deleteState() {
	c.Eventually(func() error {
		return c.Client.CoreV1().ConfigMaps(tc.Namespace).Delete(c.Context, names.State(names.Program), metav1.DeleteOptions{})
	})
}

// freeze wakes the old leader while its successor is at work.
func (c *chaos) freeze() {
	frozen := c.leader(nil)
	c.Must(frozen.Signal(syscall.SIGSTOP))
	c.leader(frozen)
	c.Must(frozen.Signal(syscall.SIGCONT))
	c.Eventually(func() error { return tc.Want(frozen.Exited(), "the old leader still runs") })
}

// spoil spares the Lease, whose loss is another fault.
func (c *chaos) spoil(faults ...tc.Fault) {
	chance := rand.New(rand.NewPCG(c.Uint64(), 0))
	c.proxy.Intercept(func(r *http.Request) tc.Fault {
		if chance.IntN(3) > 0 || strings.Contains(r.URL.Path, "/leases") {
			return tc.NoFault
		}
		return faults[chance.IntN(len(faults))]
	})
	time.Sleep(6 * time.Second)
	c.proxy.Intercept(nil)
}

// restartAPIServer lets the controller back only when the promises' watcher is, which must miss no event.
func (c *chaos) restartAPIServer() {
	c.proxy.Intercept(func(*http.Request) tc.Fault { return tc.FailEarly })
	c.CatchUp()
	c.RestartAPIServer()
	c.CatchUp()
	c.proxy.Intercept(nil)
}
