package untaint

import "slices"

// DriverNotRegistered is the reason of a node that waits for a CSI driver.
const DriverNotRegistered Reason = "DriverNotRegistered"

var driverReasons = []advised{
	{DriverNotRegistered, "Read the log of the plugin's registrar, and check the name under csiDrivers."},
}

func checkDriver(snapshot Snapshot, driver string) result {
	registered := slices.Contains(snapshot.CSINode.DriversOn(snapshot.Node), driver)
	return fact("CSI driver "+driver, "it is listed in the node's CSINode", DriverNotRegistered, when(!registered, "it has not registered with the kubelet"))
}
